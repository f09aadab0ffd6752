"""The control plane: how ranks find each other, meet before a collective, and learn of a failure."""
