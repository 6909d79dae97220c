"""The GPU check, and its stand-in for a card. It may use `benchmarks` and the layers below."""
