"""An online click-through-rate service for Deep Interest Networks."""

import os

# ONNX Runtime reports usage to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
