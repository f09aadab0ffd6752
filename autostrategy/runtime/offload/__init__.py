"""State that waits in files or in host memory."""
