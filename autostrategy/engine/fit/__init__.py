"""The loops of fit, evaluate and predict."""
