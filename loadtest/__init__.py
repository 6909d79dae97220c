"""Load tests and benchmarks. Run them from the repository's root."""
