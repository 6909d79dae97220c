"""Finding attention units in a lifted graph, for the fused kernels. It may use the rest of `graph`."""
