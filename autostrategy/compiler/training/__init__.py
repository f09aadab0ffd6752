"""The passes that always run: they turn a forward graph into one update."""
