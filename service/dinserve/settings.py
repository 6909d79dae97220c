"""The server's settings. Each is a flag of `dinserve serve` and a DINSERVE_* variable."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from dinserve.engine import AttentionChoice, Precision
from dinserve.remote.layout import DEFAULT_PREFIX
from dinserve.request_schema import Limits


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DINSERVE_", env_ignore_empty=True, frozen=True)

    bundle: Path = Field(description="the folder that `dinserve export` wrote")
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on")
    workers: int = Field(1, ge=1, description="server processes, which share one copy of the tables")
    threads: int = Field(0, ge=0, description="engine threads in each worker; 0 divides the cores among them")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$", description="auto, cpu, cuda or cuda:N")
    precision: Precision = Field("fp32", description="of attention's products on a GPU")
    gpu_buffer_mb: int = Field(1024, ge=1, description="the most that one working buffer or arena on the card may take")
    attention: AttentionChoice = Field("fused", description="the fused kernel, or the exported graph")
    max_body_bytes: int = Field(Limits.max_body_bytes, ge=1, description="the largest request body")
    max_candidates: int = Field(Limits.max_candidates, ge=1, description="the most candidates in a request")
    max_history: int = Field(Limits.max_history, ge=1, description="the most entries in a history list")
    max_queue_ms: float = Field(5000, gt=0, description="estimated waiting work at which requests get a 503")
    deadline_ms: float = Field(30_000, gt=0, allow_inf_nan=False, description="for requests that send none")
    redis_url: SecretStr | None = Field(None, description="the Redis that has the published rows and live updates")
    redis_prefix: str = Field(
        DEFAULT_PREFIX, description="of Redis keys; unrelated models in one Redis each need their own"
    )
    redis_timeout_ms: float = Field(50, gt=0, description="how long a request waits for one answer from Redis")
    cache_rows: int = Field(100_000, ge=0, description="rows that each worker keeps of each table in Redis")
    rows_from: Literal["redis", "files"] = Field(
        "redis", description="with files, Redis supplies only what the bundle lacks"
    )
    unavailable_rows: Literal["error", "zeros"] = Field(
        "error", description="a 503, or degraded scores, for rows not to be had"
    )

    @property
    def limits(self) -> Limits:
        return Limits(self.max_body_bytes, self.max_candidates, self.max_history)

    @property
    def engine_threads(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.threads or max(1, cores // self.workers)
