"""Inference programs in Paddle's older format, `.pdmodel`. PIR's files cannot name oneDNN's int8 ops."""
