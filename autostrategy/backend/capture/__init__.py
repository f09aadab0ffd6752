"""From the user's model to a graph: tracing it with Paddle, and lifting the ops."""
