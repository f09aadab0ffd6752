"""The optimizer: from reduced gradients to new weights."""
