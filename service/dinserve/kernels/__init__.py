"""What Numba compiles. No kernel is specialised to a model, so a new one compiles nothing. It may use `bundle`."""
