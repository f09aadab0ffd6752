"""Training with plain Paddle, or on a copy of the model, to have something to compare with."""
