"""The ops of our own that several passes share, each with its traits and its cost."""
