"""The errors that users can act on, and the HTTP status of each."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:  # Engines raise these errors, and run without pydantic.
    from pydantic import ValidationError

_LONGEST_FIELD = 1024


class DinserveError(Exception):
    """Its message names the cause, and is all that the command line prints."""


class BundleError(DinserveError):
    """A bundle is missing, damaged or of a format that this release can't read."""


class ExportError(DinserveError):
    """A model can't be exported so that it keeps its scores. Nothing was written."""


class TableError(ExportError):
    """A CSV or Parquet file can't be read, or can be read in more than one way."""


class TrainingError(DinserveError):
    """A training config doesn't fit its data, or the training failed."""


class DeviceError(DinserveError):
    """Something that a device needs is missing."""


class GpuFailure(DeviceError):
    """A card and its libraries are there, and the engine doesn't work on them."""


class RemoteError(DinserveError):
    """Redis can't be reached, or doesn't hold what it should."""


class UpdateError(DinserveError):
    """A live update is invalid, or was recorded and not delivered. The message says which."""


class RequestError(DinserveError):
    """A request gets no scores. `field` is the path to the part of the body at fault, if one is."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal_error"

    def __init__(self, message: str, field: str | None = None) -> None:
        field = field and field[:_LONGEST_FIELD]  # It may hold a key of the caller's.
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field


class Unauthorized(RequestError):
    status, code = 401, "unauthorized"


class Forbidden(RequestError):
    status, code = 403, "forbidden"


class UnknownVersion(RequestError):
    status, code = 404, "unknown_version"


class Conflict(RequestError):
    status, code = 409, "conflict"


class Abandoned(RequestError):
    status, code = 499, "abandoned"  # Nobody is there to be sent it.


class BodyTooLarge(RequestError):
    status, code = 413, "body_too_large"


class InvalidRequest(RequestError):
    status, code = 422, "invalid_request"


class TooManyCandidates(InvalidRequest, RequestError):  # The metrics list RequestError's direct subclasses.
    """It is over a limit that the same request with fewer candidates may be within."""

    code = "too_many_candidates"


class Overloaded(RequestError):
    status, code = 503, "overloaded"


class Unavailable(RequestError):
    status, code = 503, "unavailable"


class StoreError(Unavailable):
    """The event store can't be reached, or doesn't hold what it should."""


class DeadlinePassed(RequestError):
    status, code = 504, "deadline_passed"

    def __init__(self, before: str = "the scores were ready") -> None:
        super().__init__(f"the deadline passed before {before}")


def first_line(error: BaseException) -> str:
    """Of a library's error, which may go on for pages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def field_path(*steps: str | int) -> str:
    """("candidates", 3, "price") is candidates[3].price."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")


def first_problem(error: "ValidationError") -> str:
    """One line on what is wrong with a file or setting."""
    problem = error.errors(include_input=False)[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"{field_path(*problem['loc'])}: {message}" if problem["loc"] else message
