"""What Numba compiles. It may use `bundle`."""
