"""The insides of Paddle's DataLoader, and of the generators that datasets keep."""
