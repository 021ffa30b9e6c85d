"""A small classifier that learns from the model's answers, and the check that says how far to trust it."""
