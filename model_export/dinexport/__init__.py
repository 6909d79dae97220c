"""Offline tools that turn a trained Deep Interest Network into a dinserve bundle."""

from dinexport.live import export_model
from dinserve.errors import ExportError

__all__ = ["ExportError", "export_model"]
