"""Compiling a kernel's Python to machine code, and calling it."""
