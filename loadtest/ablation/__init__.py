"""The models compared on real data. See docs/results.md."""
