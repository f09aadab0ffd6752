"""This rank's part of the weights and of the optimizer's state."""
