"""What is stored beside the pin: the rollout under way, and verdicts on versions. All of it blocks."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args
from urllib.parse import quote, unquote

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dinserve.errors import BundleError, DinserveError
from dinserve.outputs import replace_text

FORMAT_VERSION = 1
Kind = Literal["doubted", "refusing", "passed", "aborted"]
"""Of several verdicts on a version, the last of these counts. `doubted` is by the descriptions alone."""
_KINDS: tuple[Kind, ...] = get_args(Kind)


class Rollout(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    name: str
    model_version: str
    against: str
    """The version that stays current meanwhile."""
    shadow: bool = False
    share: float = Field(0, ge=0, le=1)
    since: float = 0
    """The Unix time from which `share` holds. It is set a little ahead, so that all workers change together."""
    earlier_share: float = Field(0, ge=0, le=1)
    forced: bool = False
    run: str = ""
    """Figures are added up for as long as this stays the same."""
    poll: str = ""
    """When this changes, each worker reports what the gate makes of its own traffic."""

    @property
    def mode(self) -> Literal["canary", "shadow"]:
        return "shadow" if self.shadow else "canary"

    def users_share(self) -> float:
        return 0 if self.shadow else self.share if time.time() >= self.since else self.earlier_share


class Verdict(NamedTuple):
    kind: Kind
    reason: str = ""
    replaced: str | None = None
    """The version that it was promoted over, which a rollback returns to."""

    @property
    def holds(self) -> bool:
        return self.kind != "passed"


class Records:
    """Each verdict is a file of its own, so workers and operators never write over one another's."""

    def __init__(self, folder: Path, private_folder: Path) -> None:
        """`private_folder` is one server's. It takes the verdicts if `folder` can't."""
        self._rollout, self._homes = folder / ".rollout.json", (folder / ".verdicts", private_folder / "verdicts")
        self._read: dict[tuple[Path, int], Verdict] = {}

    def rollout(self) -> Rollout | None:
        try:
            return Rollout.model_validate_json(self._rollout.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValidationError):
            message = "is unreadable, damaged or of a newer format; pin the version to serve, then delete the file"
            raise BundleError(f"{self._rollout} {message}") from None

    def write_rollout(self, rollout: Rollout | None) -> None:
        if rollout:
            replace_text(self._rollout, rollout.model_dump_json())
        elif self._rollout.exists():
            self._rollout.unlink(missing_ok=True)

    def verdicts(self) -> dict[str, Verdict]:
        """By model version."""
        found, read = list[tuple[str, Verdict]](), {}
        for file in (each for home in self._homes for each in home.glob("*.*.json")):
            model_version, _, kind = file.stem.rpartition(".")
            with suppress(OSError):
                if kind in _KINDS:
                    key = file, file.stat().st_mtime_ns
                    read[key] = self._read.get(key) or _verdict_in(file, kind)
                    found.append((unquote(model_version), read[key]))
        self._read = read
        return dict(sorted(found, key=lambda each: _KINDS.index(each[1].kind)))

    def write_verdict(self, model_version: str, verdict: Verdict, is_one_bundle: bool) -> None:
        """A bundle's own folder is never written to."""
        text = json.dumps({"format_version": FORMAT_VERSION, "reason": verdict.reason, "replaced": verdict.replaced})
        (shared, private), name = self._homes, _file_name(model_version, verdict.kind)
        if not is_one_bundle:
            with suppress(OSError, DinserveError):
                shared.mkdir(exist_ok=True)
                replace_text(shared / name, text)
                return
        private.mkdir(parents=True, exist_ok=True)
        replace_text(private / name, text)

    def forget_abort(self, model_version: str) -> None:
        for file in filter(Path.exists, (home / _file_name(model_version, "aborted") for home in self._homes)):
            file.unlink(missing_ok=True)


def _file_name(model_version: str, kind: Kind) -> str:
    return f"{quote(model_version, safe='')}.{kind}.json"


def _verdict_in(file: Path, kind: Kind) -> Verdict:
    """Its name is enough to go by."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        if (stored := json.loads(file.read_bytes()))["format_version"] == FORMAT_VERSION:
            return Verdict(kind, str(stored["reason"]), stored["replaced"] and str(stored["replaced"]))
    return Verdict(kind, f"{file} says so, and its reason can't be read")
