"""Paddle 3's semi-automatic interface, over annotations and a session. `autostrategy.dist` has its names."""
