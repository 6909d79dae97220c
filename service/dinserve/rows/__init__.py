"""Embeddings and items, from files or Redis, and their live updates. It may use `request` and the layers below."""
