"""The ways in which a request to score can arrive. Each is an adapter over the one request path."""
