"""The GPU engine. All of it also runs on CPU tensors, under Triton's interpreter."""
