"""The `dinserve` command, which may use every layer. Each subcommand imports what it needs, and no more."""

import argparse
import io
import os
import sys
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from dinserve.bundle.reader import Bundle
from dinserve.errors import DinserveError, first_problem
from dinserve.options import DEFAULT_EVENTS_PREFIX, DEFAULT_PREFIX, MIN_ROWS
from dinserve.settings import Settings

_NOT_PASSED = 3  # As an exit status, 1 is an error, and 2 is argparse's.


def _settings(arguments: argparse.Namespace, **fixed: Any) -> Settings:
    given = {name: value for name in Settings.model_fields if (value := getattr(arguments, name, None)) is not None}
    try:
        return Settings(**given | fixed)
    except ValidationError as error:
        raise DinserveError(f"setting {first_problem(error)}") from None


def _serve(arguments: argparse.Namespace) -> None:
    from dinserve.api.server import serve

    serve(_settings(arguments))


def _demo(arguments: argparse.Namespace) -> None:
    from dinserve.cli.demo import DEMO_BUNDLE, DEMO_EXAMPLE, load_clicks, run_demo

    run = load_clicks if arguments.only_load else run_demo
    run(_settings(arguments, bundle=DEMO_BUNDLE, example=DEMO_EXAMPLE))


def _inspect(arguments: argparse.Namespace) -> None:
    from dinserve.cli.describe import describe

    print(describe(Bundle.open(arguments.bundle)))


def _need_export_extra(command: str) -> None:
    libraries = ("torch", "onnx", "onnxscript", "polars", "h5py", "safetensors", "matplotlib")
    if missing := [name for name in libraries if not find_spec(name)]:
        raise DinserveError(f"{command} needs {', '.join(missing)}: install dinserve with its [export] extra")


def _train(arguments: argparse.Namespace) -> None:
    _need_export_extra("training")
    from dinexport.training.run import train

    options = {name: getattr(arguments, name) for name in ("earlier_run", "through_newest", "require_pass")}
    report = train(arguments.config, arguments.out, arguments.data, arguments.seed, **options)
    if report and arguments.require_pass and not report["verdict"]["passed"]:
        sys.exit(_NOT_PASSED)


def _utf8(argument: str) -> str:
    """An ASCII locale leaves an argument's other bytes undecoded."""
    return argument.encode(errors="surrogateescape").decode()


def _rates(argument: str) -> float | dict[str, float]:
    pairs = [each.rpartition("=") for each in _utf8(argument).split(",")]
    try:
        return {name: float(rate) for name, _, rate in pairs} if "=" in argument else float(argument)
    except ValueError:
        raise argparse.ArgumentTypeError("expected a number, or NAME=NUMBER for each output") from None


def _actions(argument: str) -> str | dict[str, str]:
    pairs = [each.rpartition("=") for each in _utf8(argument).split(",")]
    return {name: action for name, _, action in pairs} if "=" in argument or len(pairs) > 1 else pairs[0][2]


def _wait(argument: str) -> tuple[str | None, float]:
    label, _, minutes = _utf8(argument).rpartition("=")
    with suppress(ValueError):
        if 0 <= float(minutes) < 10**7:
            return label or None, float(minutes)
    raise argparse.ArgumentTypeError("expected a number of minutes, or LABEL=MINUTES")


def _choices(arguments: argparse.Namespace) -> Any:
    from dinexport.offline.questions import Choices

    given: dict[str, Any] = {"bundle": getattr(arguments, "a", None)} | vars(arguments)
    return Choices(**{name: value for name, value in given.items() if name in Choices._fields})


def _with_updates(arguments: argparse.Namespace, path: Path) -> tuple[Bundle, Any]:
    from dinexport.offline.replaying import Replay
    from dinserve.rows.remote.log_places import beside

    bundle = Bundle.open(path)
    log = Path(arguments.update_log or beside(bundle.path, arguments.redis_prefix))
    return bundle, Replay(bundle, log, arguments.updates)


def _score(arguments: argparse.Namespace) -> None:
    _need_export_extra("scoring a file")
    from dinexport.offline.scoring import score_file

    bundle, replay = _with_updates(arguments, arguments.bundle)
    score_file(bundle, arguments.file, arguments.out, _choices(arguments), replay)


def _calibrate(arguments: argparse.Namespace) -> None:
    _need_export_extra("calibrating")
    from dinexport.offline.calibrating import calibrate

    bundle, replay = _with_updates(arguments, arguments.bundle)
    calibrate(bundle, arguments.file, arguments.out, _choices(arguments), replay)


def _compare(arguments: argparse.Namespace) -> None:
    _need_export_extra("comparing")
    from dinexport.offline.comparing import compare

    both = [_with_updates(arguments, each) for each in (arguments.a, arguments.b)]
    if not compare(both, arguments.file, arguments.out, _choices(arguments)) and arguments.require_pass:
        sys.exit(_NOT_PASSED)


def _steer(arguments: argparse.Namespace) -> None:
    from dinserve.cli.steering import steer

    if not steer(arguments):
        sys.exit(_NOT_PASSED)


def _share(argument: str) -> float:
    if argument == "1":
        raise argparse.ArgumentTypeError("write 1% or 100%")
    with suppress(ValueError):
        if 0 <= (share := float(argument.removesuffix("%")) / (100 if argument.endswith("%") else 1)) <= 1:
            return share
    raise argparse.ArgumentTypeError("expected a share from 0 to 1, or from 0% to 100%")


def _join(arguments: argparse.Namespace) -> None:
    _need_export_extra("joining")
    from dinexport.offline.joining import Options, join_files

    options = Options(**{name: getattr(arguments, name) for name in Options._fields})
    join_files(Bundle.open(arguments.bundle), arguments.requests, arguments.clicks, arguments.out, options)


def _load_events(arguments: argparse.Namespace) -> None:
    _need_export_extra("loading events")
    from dinexport.offline.loading import load_config

    load_config(arguments.config, arguments.data or arguments.config.parent, arguments.events, arguments.events_prefix)


def _export(arguments: argparse.Namespace) -> None:
    _need_export_extra("exporting")
    from dinexport.export.checkpoint import export_checkpoint
    from dinexport.onnx_files.exporting import export_onnx
    from dinserve.bundle.features.recall import in_words

    names = ("check", "encoders", "raw_values", "items", "item_key", "items_as_of", "onnx", "negative_rate", "name")
    options = {name: getattr(arguments, name) for name in (*names, "unverified", "history_action", "user_id")}
    export = export_onnx if arguments.checkpoint.suffix.lower() == ".onnx" else export_checkpoint
    bundle = export(arguments.checkpoint, arguments.config, arguments.out, **options)
    manifest = bundle.manifest
    print(f"Wrote model {manifest.model_version} to {bundle.path}.\nIt is {manifest.verification}.")
    if numbered := [each.name for each in manifest.features.id_features if each.coding.kind == "rows"]:
        print(f"It takes the framework's row numbers, and not raw ids, for {', '.join(numbered)}.")
    if catalogue := manifest.features.catalogue:
        count = manifest.count("catalogue_index")
        print(f"Its catalogue has {', '.join(catalogue.attributes)} for {count:,} values of {catalogue.key}.")
    if manifest.features.histories:
        print(in_words(manifest.features))


def _in_redis(arguments: argparse.Namespace) -> None:
    """Runs `publish_command`, `versions_command` or `update_command`."""
    from dinserve.cli import redis_commands

    getattr(redis_commands, f"{arguments.command}_command")(arguments)


def _add_variable(
    parser: argparse.ArgumentParser, name: str, text: str, default: str | None = None, required: bool = False
) -> None:
    variable = f"DINSERVE_{name.upper()}"
    value = os.environ.get(variable) or default
    flag = f"--{name.replace('_', '-')}"
    parser.add_argument(flag, default=value, required=required and not value, help=f"{text} (or {variable})")


def _add_store_options(parser: argparse.ArgumentParser, text: str, required: bool) -> None:
    _add_variable(parser, "events", text, required=required)
    _add_variable(parser, "events_prefix", "of its keys in Redis", DEFAULT_EVENTS_PREFIX)


def _add_redis_options(parser: argparse.ArgumentParser, with_log: bool, with_url: bool = True) -> None:
    add = partial(_add_variable, parser)
    if with_url:
        text = "redis[s]://... of a standalone Redis or any node of a Cluster, or redis[s]+sentinel://HOSTS/NAME"
        add("redis_url", text, required=True)
    add("redis_prefix", "of Redis keys", DEFAULT_PREFIX)
    if with_log:
        add("update_log", "the durable file of live updates; by default the one that `publish` used")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each setting is also an environment variable, such as DINSERVE_PORT. A flag wins over it."
    for name, field in Settings.model_fields.items():
        if not field.is_required():
            choices = [each for each in get_args(field.annotation) if isinstance(each, str)] or None
            text = field.description if field.default is None else f"{field.description} (default: {field.default})"
            kind: Any = {"action": argparse.BooleanOptionalAction} if field.annotation is bool else {"choices": choices}
            parser.add_argument(f"--{name.replace('_', '-')}", help=text, **kind)


def _add_rollout_actions(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The admin key is read from DINSERVE_ADMIN_KEY."
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, text: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=text, description=text, epilog=parser.epilog)
        subparser.set_defaults(run=_steer, action=name)
        _add_variable(subparser, "url", "the server's; by default this machine, at DINSERVE_PORT or 8000")
        subparser.add_argument("--model", type=_utf8, help="which one, if the server has several")
        subparser.add_argument("--json", action="store_true", help="print the server's reply as it is")
        return subparser

    action("status", "list the versions, and show how a canary or a shadow differs")
    action("pin", "serve this version, whatever else arrives").add_argument("version", type=_utf8)
    action("unpin", "serve the newest version again")
    action("back", "roll back: pin the next working version below the current one")
    canary = action("canary", "give a version a share of the users, or change that share")
    shadow = action("shadow", "have a version score a share of the requests, without changing any reply")
    for each in (canary, shadow):
        each.add_argument("version", type=_utf8)
        each.add_argument("share", type=_share, help="such as 10%% or 0.1")
    promote = action("promote", "make the canary or the shadow the current version")
    promote.add_argument("version", type=_utf8, nargs="?", help="or this version, such as one that the gate holds back")
    for each in (canary, shadow, promote):
        each.add_argument("--force", action="store_true", help="overrule the gate")
    action("abort", "end the canary or the shadow, and keep the current version")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dinserve", description="Click-through rates from a Deep Interest Network.")
    parser.add_argument("--version", action="version", version=f"dinserve {version('dinserve')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(run=run, command=name)
        return subparser

    demo = command("demo", _demo, "serve the shipped synthetic model and show a scored request")
    demo.add_argument("--only-load", action="store_true", help="put its synthetic clicks in --events, and exit")
    _add_settings(demo)
    demo.set_defaults(workers=1, log_format="text")

    export = command("export", _export, "turn a checkpoint into a bundle")
    export.add_argument(
        "checkpoint",
        type=Path,
        help="any ranker's .onnx file; or a DIN's PyTorch, Keras .h5, safetensors or npz file, or SavedModel",
    )
    export.add_argument(
        "--config", type=Path, help="JSON with what the checkpoint doesn't say, such as the framework and args"
    )
    export.add_argument("--check", type=Path, help="a table of raw rows with the framework's score, or requests")
    export.add_argument("--unverified", action="store_true", help="export even with settings that no check confirms")
    export.add_argument("--encoders", type=Path, help="JSON with your vocabularies and scalers, to take raw values")
    export.add_argument(
        "--raw-values", action="store_true", help="take raw values, through FuxiCTR's or RecBole's tokens"
    )
    export.add_argument("--onnx", type=Path, metavar="FILE", help="also write one self-contained ONNX model")
    text = "undo keeping this share of negatives; with several outputs, NAME=W[,NAME=W...]"
    export.add_argument("--negative-rate", type=_rates, default=1, metavar="W", help=text)
    export.add_argument("--items", type=Path, help="CSV or Parquet with each item's attributes, for the catalogue")
    export.add_argument(
        "--item-key", help="the feature that identifies an item (default: attention's query with most ids)"
    )
    export.add_argument("--items-as-of", type=int, default=0, metavar="N", help="live updates up to N are in --items")
    text = "which events its histories hold, for requests by user_key: ACTION, or LIST=ACTION for each"
    export.add_argument("--history-action", type=_actions, metavar="ACTION", help=f"{text} (default: clicked, if one)")
    export.add_argument("--user-id", metavar="FEATURE", help="the feature that user_key fills (default: user_id)")
    export.add_argument("--name", help="of the model, the same for all its versions, which then share item updates")
    export.add_argument("--out", type=Path, required=True, help="the bundle's folder")

    train = command("train", _train, "train a model on a click log, and write its bundle and a report")
    train.add_argument("config", type=Path, help="TOML that names the files, the columns and the model")
    train.add_argument("--data", type=Path, metavar="DIR", help="where its files are (default: beside the config)")
    train.add_argument("--seed", type=int, default=0, help="(default: %(default)s)")
    train.add_argument("--out", type=Path, required=True, metavar="DIR", help="an interrupted run there is resumed")
    text = "go on from the run whose --out was RUN, with the rows that came since"
    train.add_argument("--from", dest="earlier_run", type=Path, metavar="RUN", help=text)
    text = "once the model has been evaluated, train it on the held-out rows too, and write that one's bundle"
    train.add_argument("--through-newest", action="store_true", help=text)
    text = "if the verdict is against the model, write no bundle and exit with status 3"
    train.add_argument("--require-pass", action="store_true", help=text)

    score = command("score", _score, "score a file offline, with metrics if it has labels")
    score.add_argument("bundle", type=Path)
    text = "a training config (.toml); or a table of candidates or a request log, as a file, folder or quoted glob"
    score.add_argument("file", type=Path, help=text)
    text = "a .csv, .parquet or .jsonl file for the scores (default: CSV on standard output)"
    score.add_argument("--out", type=Path, help=text)

    compare = command("compare", _compare, "score a file with two versions, and say how they differ")
    compare.add_argument("a", type=Path, metavar="A", help="the current version's bundle")
    compare.add_argument("b", type=Path, metavar="B", help="the new one's")
    compare.add_argument("file", type=Path, metavar="FILE", help="a request log, a table or a config, as for `score`")
    compare.add_argument("--out", type=Path, help="a .csv, .parquet or .jsonl file for both scores of each candidate")
    text = "exit with status 3 if B refuses requests that A answers, or is worse by any metric"
    compare.add_argument("--require-pass", action="store_true", help=text)

    for each in (score, compare):
        text = "a column to carry through to the output, such as an id; repeat it for several"
        each.add_argument("--keep", type=_utf8, action="append", default=[], metavar="COLUMN", help=text)
        text = "a table's column of users, for GAUC (default: group, if there is one)"
        each.add_argument("--group", type=_utf8, help=text)

    calibrate = command("calibrate", _calibrate, "fit a monotone correction of the scores, and write a new version")
    calibrate.add_argument("bundle", type=Path)
    calibrate.add_argument("file", type=Path, help="labelled rows, as `score` takes them")
    calibrate.add_argument("--out", type=Path, required=True, help="the new bundle's folder")

    for each in (score, compare, calibrate):
        text = "a table's column of clicks, or OUTPUT=COLUMN for each output (default: label, and label_OUTPUT)"
        each.add_argument("--label", type=_utf8, action="append", default=[], help=text)
        text = "apply all live updates, or none (default: those that a logged request's server had)"
        each.add_argument("--updates", action=argparse.BooleanOptionalAction, help=text)
        weights = each.add_mutually_exclusive_group()
        text = "the column of row weights (default: a config's log.weight, or else none)"
        weights.add_argument("--weight", type=_utf8, metavar="COLUMN", help=text)
        weights.add_argument("--no-weight", dest="weight", action="store_const", const="", help="count each row once")
        each.add_argument("--data", type=Path, metavar="DIR", help="where a config's files are (default: beside it)")
        text = "count a config's or a joined table's rows from this time on (default: the model's test on)"
        each.add_argument("--since", metavar="TIME", help=text)
        each.add_argument("--until", metavar="TIME", help="and only those before this one")
        _add_redis_options(each, with_log=True, with_url=False)

    join = command("join", _join, "join a request log with the clicks that came later, into a labelled table")
    join.add_argument("bundle", type=Path, help="any version of the model that was served")
    join.add_argument("requests", type=Path, help="the request log: a file, folder or quoted glob")
    join.add_argument("clicks", type=Path, help="a table with request_id and the item, and if it can the time")
    join.add_argument("--out", type=Path, required=True, help="a .parquet, .jsonl or .csv file")
    text = "a table of what was shown, with request_id and the item (default: a request's top_k, or all its candidates)"
    join.add_argument("--shown", type=Path, metavar="FILE", help=text)
    text = "how long a click may take, or one label; 0 if all have come (default: 30 for clicks, and 1440 for others)"
    join.add_argument("--wait", type=_wait, action="append", default=[], metavar="[LABEL=]MINUTES", help=text)
    join.add_argument(
        "--item", type=_utf8, metavar="FEATURE", help="what identifies a candidate (default: the model's item)"
    )
    text = "a column of 0 and 1 among the clicks: COLUMN for the click, or LABEL=COLUMN for another label"
    join.add_argument("--label", type=_utf8, action="append", default=[], help=text)
    text = "an action among the clicks that is an outcome, though the model has no output for it"
    join.add_argument("--new-label", type=_utf8, action="append", default=[], metavar="ACTION", help=text)
    text = "a column to carry through from the clicks or --shown, such as the time watched"
    join.add_argument("--keep", type=_utf8, action="append", default=[], metavar="COLUMN", help=text)
    _add_store_options(join, "the event store, whose erased users are left out", required=False)
    for each in (score, compare, calibrate, join):
        each.add_argument("--model", help="whose records to read in a log of several models (default: the bundle's)")

    events = command("events", None, "work on the event store").add_subparsers(required=True, metavar="COMMAND")
    text = "fill the event store from a training config's files; it is safe to repeat, and beside a server"
    load = events.add_parser("load", help=text, description=text)
    load.set_defaults(run=_load_events)
    load.add_argument("config", type=Path, help="TOML, as `train` takes it")
    load.add_argument("--data", type=Path, metavar="DIR", help="where its files are (default: beside the config)")
    _add_store_options(load, "a file or a Redis URL, as for `serve`", required=True)

    serve = command("serve", _serve, "serve a bundle, the newest in a folder of them, or several models")
    serve.add_argument("bundle", nargs="?", help=Settings.model_fields["bundle"].description)
    _add_settings(serve)

    _add_rollout_actions(command("rollout", None, "list, pin and roll out the versions of a running server"))

    publish = command("publish", _in_redis, "write a bundle's tables and catalogue to Redis")
    publish.add_argument("bundle", type=Path)
    publish.add_argument("--thin", type=Path, metavar="DIR", help="also write a bundle without what was published")
    publish.add_argument(
        "--min-rows", type=int, default=MIN_ROWS, help="publish tables with more rows (default: %(default)s)"
    )
    answers = publish.add_mutually_exclusive_group()
    answers.add_argument("--continues", metavar="VERSION", help="it is a new version of that one's model")
    answers.add_argument("--new-model", action="store_true", help="it shares no live updates with what is there")
    _add_redis_options(publish, with_log=True)

    versions = command("versions", _in_redis, "list the versions in Redis, or remove one")
    versions.add_argument("--remove", metavar="VERSION")
    _add_redis_options(versions, with_log=False)

    update = command("update", _in_redis, "change items and embedding rows on running servers")
    update.add_argument("bundle", type=Path, help="full or thin")
    update.add_argument(
        "file", type=Path, nargs="?", help="JSON lines, one update on each; with none, Redis is caught up"
    )
    _add_redis_options(update, with_log=True)

    inspect = command("inspect", _inspect, "check a bundle, and show its features, sizes and an example request")
    inspect.add_argument("bundle", type=Path)
    return parser


def main(argv: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Ids and names are UTF-8, whatever the locale.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (DinserveError, OSError) as error:
        sys.exit(f"dinserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
