"""What a plan costs in memory, traffic and time."""
