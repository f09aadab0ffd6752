"""What `Engine` offers only because Paddle's own Engine does."""
