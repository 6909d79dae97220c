"""The format of a model on disk, and of what it takes. It may use only the top-level helpers."""
