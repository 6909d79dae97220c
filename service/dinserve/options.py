"""The choices and defaults that the settings share with the layers above. It imports no library."""

from dataclasses import dataclass
from typing import Literal

AttentionChoice = Literal["fused", "onnx"]
Precision = Literal["fp32", "fp16", "bf16"]

MODEL_NAME = r"[\w.-]+"
DEFAULT_PREFIX = "dinserve"
DEFAULT_EVENTS_PREFIX = "dinserve-events"
EVENTS_PER_ACTION, EVENTS_DAYS = 1000, 180.0  # What the event store keeps of a user by default
MIN_ROWS = 1000  # Tables with more rows go to Redis by default.


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 8 * 2**20
    max_candidates: int = 10_000
    max_history: int = 10_000
