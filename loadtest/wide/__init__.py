"""The wide table: every feature and interface, at sizes drawn from a seed."""
