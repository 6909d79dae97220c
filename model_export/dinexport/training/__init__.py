"""Training our models on a click log."""
