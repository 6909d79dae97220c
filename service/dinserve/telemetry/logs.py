"""The server's log. No line holds a feature's value, a key or a password."""

import logging
from datetime import UTC, datetime
from typing import Any

import orjson

_REQUEST_FIELDS = ("request_id", "status", "code", "milliseconds", "model_version", "last_update")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname, "pid": record.process}
        line |= {"message": record.getMessage().encode(errors="replace").decode()}
        line |= {name: getattr(record, name) for name in _REQUEST_FIELDS if hasattr(record, name)}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info).encode(errors="replace").decode()
        return orjson.dumps(line).decode()


def log_config(log_format: str) -> dict[str, Any]:
    formatter = {"()": JsonFormatter} if log_format == "json" else {"format": "%(levelname)-8s %(message)s"}
    logger = {"handlers": ["stderr"], "level": "INFO", "propagate": False}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"chosen": formatter},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "chosen"}},
        "loggers": {"dinserve": logger, "uvicorn": logger},
    }
