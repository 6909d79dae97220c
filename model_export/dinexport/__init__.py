"""Offline tools that turn a trained Deep Interest Network into a dinserve bundle."""

from typing import TYPE_CHECKING, Any

from dinserve.errors import ExportError

if TYPE_CHECKING:
    from dinexport.tracing.live import export_model

__all__ = ["ExportError", "export_model"]


def __getattr__(name: str) -> Any:
    """Torch takes seconds to import, and scoring and calibrating don't need it."""
    if name != "export_model":
        raise AttributeError(name)
    from dinexport.tracing.live import export_model

    return export_model
