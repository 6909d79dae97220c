"""Exporting a ranker from an ONNX file, whichever framework wrote it. It may use `tracing` and all below that."""
