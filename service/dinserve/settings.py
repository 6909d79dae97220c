"""The server's settings. Each is a flag of `dinserve serve` and a DINSERVE_* variable."""

import ssl
from ipaddress import ip_address
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, FilePath, SecretStr, TypeAdapter, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from dinserve import cuda
from dinserve.cores import usable_cores
from dinserve.options import (
    DEFAULT_EVENTS_PREFIX,
    DEFAULT_PREFIX,
    EVENTS_DAYS,
    EVENTS_PER_ACTION,
    MODEL_NAME,
    AttentionChoice,
    Limits,
    Precision,
)

_MOST_WORKERS, _MOST_WORKERS_ON_A_CARD = 16, 4  # By default. Each has its own caches, or its own CUDA context.


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DINSERVE_", env_ignore_empty=True, frozen=True)

    bundle: Path = Field(
        description="a bundle, a folder of bundles of which the newest is served, or a folder of such folders"
    )
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=1, le=65535, description="the port to listen on")
    workers: int = Field(0, ge=0, description="server processes, which share the tables; 0 is one for each usable core")
    threads: int = Field(0, ge=0, description="engine threads in each worker; 0 divides the cores among the busy ones")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$", description="auto, cpu, cuda or cuda:N")
    precision: Precision = Field("fp32", description="of the fused attention kernel's products")
    gpu_buffer_mb: int = Field(1024, ge=1, description="the most that one working buffer or arena on the card may take")
    attention: AttentionChoice = Field("fused", description="our own kernels, or only the exported graphs")
    max_body_bytes: int = Field(Limits.max_body_bytes, ge=1, description="the largest request body")
    max_candidates: int = Field(Limits.max_candidates, ge=1, description="the most candidates in a request")
    max_history: int = Field(Limits.max_history, ge=1, description="the most entries in a history list")
    max_queue_ms: float = Field(1000, gt=0, description="estimated waiting work at which requests get a 503")
    deadline_ms: float = Field(10_000, gt=0, allow_inf_nan=False, description="for requests that send none")
    client_timeout_ms: float = Field(10_000, gt=0, description="for a client to send a request, or to take a reply")
    keep_alive_seconds: int = Field(
        620,  # Google Cloud's load balancer keeps one for 600 s, the longest of the common defaults.
        ge=1,
        description="how long an idle connection stays open; keep it above your load balancer's",
    )
    max_connections: int = Field(4096, ge=1, description="in each worker; past it, the stalest one is closed")
    drain_seconds: int = Field(15, ge=1, description="how long requests in flight may take after SIGTERM")
    loaded_versions: int = Field(1, ge=1, description="the current version and those below it that requests may name")
    model_name: str = Field(
        "din",
        pattern=f"^{MODEL_NAME}$",
        description="of the only model; among several, the one for requests that name none",
    )
    example: FilePath | None = Field(None, description="a request in JSON, for the page and OpenAPI to start from")
    api_keys: SecretStr | None = Field(None, description="keys for scoring, separated by commas")
    event_keys: SecretStr | None = Field(None, description="keys for sending events, separated by commas")
    admin_key: SecretStr | None = Field(
        None, description="the key for pins, rollbacks and showing or erasing a user, which are off without it"
    )
    allow_anonymous: bool = Field(False, description="listen beyond loopback without API keys")
    tls_cert: FilePath | None = Field(None, description="a PEM certificate chain, to serve HTTPS")
    tls_key: FilePath | None = Field(None, description="its private key, unless that is in the same file")
    metrics: bool = Field(True, description="collect metrics for /metrics")
    skew_time: float = Field(
        0.002, ge=0, le=1, description="the share of a worker's time for comparing traffic with training; 0 is off"
    )
    log_format: Literal["json", "text"] = Field("json", description="of the log on standard error")
    access_log: bool = Field(False, description="log every request, and not only some of the refused ones")
    request_log: Path | None = Field(None, description="a folder for a sample of requests, with their feature values")
    request_log_rate: float = Field(0.01, gt=0, le=1, description="the share of requests in that sample")
    request_log_mb: float = Field(
        1024, gt=0, allow_inf_nan=False, description="past this size, its oldest files are deleted"
    )
    redis_url: SecretStr | None = Field(
        None, description="the Redis, Cluster or Sentinels for published rows and live updates"
    )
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
    events: SecretStr | None = Field(None, description="keep users' events in this file, or at this Redis URL")
    events_prefix: str = Field(DEFAULT_EVENTS_PREFIX, description="of the event store's keys in Redis")
    create_events: bool = Field(True, description="make the event store if there is none; if not, that is an error")
    events_per_action: int = Field(
        EVENTS_PER_ACTION, ge=1, description="the most events that are kept for each user and action"
    )
    events_days: float = Field(EVENTS_DAYS, gt=0, allow_inf_nan=False, description="after which events expire")
    events_timeout_ms: float = Field(250, gt=0, description="how long a request waits for its user's events")
    unavailable_events: Literal["error", "flag"] = Field(
        "error", description="a 503, or degraded scores, if a user's events can't be read"
    )

    @property
    def limits(self) -> Limits:
        return Limits(self.max_body_bytes, self.max_candidates, self.max_history)

    @property
    def scoring_keys(self) -> list[str]:
        return _keys_in(self.api_keys)

    @property
    def writing_keys(self) -> list[str]:
        return _keys_in(self.event_keys)

    @property
    def may_use_a_card(self) -> bool:
        return self.device.startswith("cuda") or (self.device == "auto" and cuda.has_device_file())

    @property
    def worker_count(self) -> int:
        return self.workers or min(usable_cores(), _MOST_WORKERS_ON_A_CARD if self.may_use_a_card else _MOST_WORKERS)

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        for name in ("api_keys", "event_keys"):
            if getattr(self, name) is not None and not _keys_in(getattr(self, name)):
                raise ValueError(f"{name} holds no key")
        if not (self.scoring_keys or self.allow_anonymous or is_loopback(self.host)):
            raise ValueError(f"host {self.host!r} is beyond loopback, and needs --api-keys or --allow-anonymous")
        others = ("", *self.scoring_keys, *self.writing_keys)
        if self.admin_key and self.admin_key.get_secret_value().strip() in others:
            raise ValueError("admin_key must be a key of its own, and none of api_keys or event_keys")
        if not set(self.writing_keys).isdisjoint(self.scoring_keys):
            raise ValueError("event_keys must be keys of their own, and none of api_keys")
        if self.example:
            TypeAdapter(dict[str, object]).validate_json(self.example.read_bytes())
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        if self.tls_cert:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.tls_cert, self.tls_key, password="")
            except OSError as error:
                raise ValueError(
                    f"tls_cert and tls_key aren't a PEM certificate and its unencrypted key: {error}"
                ) from None
        return self


def _keys_in(listed: SecretStr | None) -> list[str]:
    return list(filter(None, map(str.strip, listed.get_secret_value().split(",")))) if listed else []


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
