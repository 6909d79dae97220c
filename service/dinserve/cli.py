"""The `dinserve` command. Each subcommand imports what it needs, so that none pays for another."""

import argparse
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from dinserve.bundle import Bundle
from dinserve.errors import DinserveError, first_problem
from dinserve.settings import Settings


def _settings(arguments: argparse.Namespace, **fixed: Any) -> Settings:
    given = {name: value for name in Settings.model_fields if (value := getattr(arguments, name, None)) is not None}
    try:
        return Settings(**given | fixed)
    except ValidationError as error:
        raise DinserveError(f"setting {first_problem(error)}") from None


def _serve(arguments: argparse.Namespace) -> None:
    from dinserve.server import serve

    serve(_settings(arguments))


def _demo(arguments: argparse.Namespace) -> None:
    from dinserve.demo import DEMO_BUNDLE, run_demo

    run_demo(_settings(arguments, bundle=DEMO_BUNDLE))


def _inspect(arguments: argparse.Namespace) -> None:
    from dinserve.describe import describe

    print(describe(Bundle.open(arguments.bundle)))


def _export(arguments: argparse.Namespace) -> None:
    if missing := [name for name in ("torch", "onnx", "onnxscript") if not find_spec(name)]:
        raise DinserveError(f"exporting needs {', '.join(missing)}: install dinserve with its [export] extra")
    from dinexport.checkpoint import export_checkpoint

    bundle = export_checkpoint(arguments.checkpoint, arguments.config, arguments.out, check=arguments.check)
    print(f"Wrote model {bundle.manifest.model_version} to {bundle.path}.\nIt is {bundle.manifest.verification}.")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each setting is also an environment variable, such as DINSERVE_PORT. A flag wins over it."
    for name, field in Settings.model_fields.items():
        if not field.is_required():
            choices = [each for each in get_args(field.annotation) if isinstance(each, str)] or None
            text = f"{field.description} (default: {field.default})"
            parser.add_argument(f"--{name.replace('_', '-')}", choices=choices, help=text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dinserve", description="Click-through rates from a Deep Interest Network.")
    parser.add_argument("--version", action="version", version=f"dinserve {version('dinserve')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(run=run)
        return subparser

    _add_settings(command("demo", _demo, "serve the shipped synthetic model and show a scored request"))

    export = command("export", _export, "turn a checkpoint into a bundle")
    export.add_argument("checkpoint", type=Path, help="a DeepCTR-Torch state_dict")
    export.add_argument("--config", type=Path, required=True, help="JSON with the framework and the model's args")
    export.add_argument("--check", type=Path, help="requests with the framework's scores, which must be matched")
    export.add_argument("--out", type=Path, required=True, help="the bundle's folder")

    serve = command("serve", _serve, "serve a bundle")
    serve.add_argument("bundle", nargs="?", help=Settings.model_fields["bundle"].description)
    _add_settings(serve)

    inspect = command("inspect", _inspect, "check a bundle, and show its features, sizes and an example request")
    inspect.add_argument("bundle", type=Path)
    return parser


def main(argv: list[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (DinserveError, OSError) as error:
        sys.exit(f"dinserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
