"""Everything that Numba compiles. No kernel is specialised to a model, so a new model compiles nothing."""
