"""Runs one drill, and prints its figures."""

import argparse
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from importlib import import_module

from dinserve.bundle.reader import Bundle
from loadtest import drills
from loadtest.benchmarks.model import BUNDLE, FOLDER, build
from loadtest.drills import Figures


def all_drills() -> dict[str, Callable[..., Figures]]:
    modules = [import_module(each.name) for each in pkgutil.iter_modules(drills.__path__, f"{drills.__name__}.")]
    return {
        name: function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith("_") and inspect.signature(function).return_annotation == Figures
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser, found = argparse.ArgumentParser(prog="python -m loadtest.drills", description=__doc__), all_drills()
    commands = parser.add_subparsers(dest="drill", required=True)
    for name, drill in sorted(found.items()):
        about = (drill.__doc__ or "").replace("%", "%%")
        command = commands.add_parser(name, help=about.partition("\n")[0], description=drill.__doc__)
        for each in inspect.signature(drill).parameters.values():
            if each.annotation in (int, float, str):
                flag = f"--{each.name.replace('_', '-')}"
                command.add_argument(flag, type=each.annotation, default=each.default, help="default: %(default)s")
    options = vars(parser.parse_args(arguments))
    drill = found[options.pop("drill")]
    if "bundle" in inspect.signature(drill).parameters:
        build(FOLDER)
        options["bundle"] = Bundle.open(FOLDER / BUNDLE)
    for name, value in drill(**options).items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
