"""FTRL, and the models that cross features explicitly. Their MLP is PALM's, so only the crossing differs."""
