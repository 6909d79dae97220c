"""Rows, the catalogue and live updates in Redis."""
