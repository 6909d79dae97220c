"""What the benchmarks share: the model, the contenders and the report. It may use `traffic` and `peers`."""
