"""Whether a trained model is any good: its figures, its verdict and its report."""
