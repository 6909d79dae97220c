"""Reading a JSON file of settings."""

import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dinserve.errors import ExportError, first_problem


def read_json[Content](path: Path, kind: type[Content]) -> Content:
    try:
        return TypeAdapter(kind).validate_python(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise ExportError(f"{path}: {first_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise ExportError(f"{path} isn't valid JSON: {error}") from None
