"""Whether faults in real traffic raise the skew alert, and honest traffic does not."""
