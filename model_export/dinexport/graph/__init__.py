"""Rewriting a model's ONNX graph so that the user's side runs once. It uses no other folder, and no torch.

`lifting` describes what the graph computes for one row, cell by cell, and `lookups` takes the tables out. `units` finds
attention for the fused kernel, `lowering` writes the rest as a graph with two sides, and `rewriting` joins those steps.
"""
