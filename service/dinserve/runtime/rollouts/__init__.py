"""Changing versions safely: canaries, shadows, the gate, and the sample of traffic that they go by."""
