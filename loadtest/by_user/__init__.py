"""Requests that leave their histories to the event store: what they cost, and that they score as in training."""
