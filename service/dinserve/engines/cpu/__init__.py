"""The CPU engine. It may use `kernels`, `bundle` and the engines' interface."""
