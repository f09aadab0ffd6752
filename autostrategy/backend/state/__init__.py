"""The state that the user's own objects hold: weights, the optimizer, schedules and generators."""
