"""A regular package, so that no library's stray `tests` is imported in its place."""
