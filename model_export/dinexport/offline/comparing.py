"""`dinserve compare`: how two versions differ on the same rows, and whether the second is any better."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dinexport.evaluation import TITLES, gauc, ratios, user_numbers, weights_or_ones
from dinexport.intervals import FEWEST_USERS, Interval, Resamples
from dinexport.offline.labels import probabilities
from dinexport.offline.periods import Summaries
from dinexport.offline.questions import Choices, Questions
from dinexport.offline.replaying import Replay
from dinexport.offline.scoring import (
    NO_LIMITS,
    Tally,
    counted_rows,
    files_of,
    is_config,
    output_rows,
    questions_in,
    scores_of,
    stand_ins,
)
from dinexport.tables.writing import check_is_no_input, write_table
from dinexport.terminal import logging_to_the_terminal
from dinserve.arrays import Floats
from dinserve.bundle.features import Features
from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import TOLERANCE, differences
from dinserve.errors import DinserveError, TableError
from dinserve.request.agreement import agreement
from dinserve.scoring.model import Model
from dinserve.text_tables import aligned, shown

_TITLES = TITLES | {"request_auc": "AUC within requests"}
_DIRECTIONS = {"auc": 1, "gauc": 1, "request_auc": 1, "logloss": -1}
_GAUC_CAUTION = "GAUC decides nothing here: it can punish a model for learning from a user's earlier rows."
_PAST_CAUTION = (
    "But B reads a user's past in another way than A. If these histories came from the event store, they have only "
    "what the logging version read, and can't judge the other: compare on a config, or try a shadow."
)
_MOST_CAUSES, _MOST_CHANGES, _MOST_NEIGHBOURS = 5, 3, 100
_NOTABLE_SHIFT = 0.02  # Of the mean score


class _Side(NamedTuple):
    letter: str
    features: Features
    questions: Questions
    scores: Floats
    tally: Tally


class _Output(NamedTuple):
    """One that both versions have."""

    name: str | None
    places: tuple[int, int]


class _Metric(NamedTuple):
    key: str
    output: str | None
    values: list[float | None]
    """A's, B's, and the difference."""
    interval: Interval | None
    direction: int
    """The sign of a gain, or 0 if it decides nothing."""

    @property
    def gain(self) -> int:
        """1 if B is clearly better, -1 if it is clearly worse, and else 0."""
        low, high = self.interval or (0, 0)
        return self.direction * ((low > TOLERANCE) - (high < -TOLERANCE))

    @property
    def title(self) -> str:
        return _TITLES[self.key] + (f" of {self.output}" if self.output else "")


def _side(letter: str, bundle: Bundle, replay: Replay, path: Path, choices: Choices, summaries: Summaries) -> _Side:
    """A's rows name the candidates, so only its `choices` keep any columns."""
    try:
        model = Model(bundle, limits=NO_LIMITS, source=replay.source)
        questions = questions_in(path, model.features, choices, summaries, replay)
        return _Side(letter, model.features, questions, *scores_of(model, path, questions, replay, may_refuse=True))
    except DinserveError as error:
        raise DinserveError(f"for {letter}, {bundle.path}: {error}") from None


def _shared_outputs(a: Features, b: Features) -> list[_Output]:
    """By name. The first of each are what callers get as `scores`, so those go together unless a name says not."""
    shared = [
        _Output(name, (place, b.output_names.index(name)))
        for place, name in enumerate(a.output_names)
        if name in b.output_names
    ]
    return shared if any(0 in each.places for each in shared) else [_Output(None, (0, 0)), *shared]


def _rankings(questions: Questions) -> tuple[str, pl.Series]:
    """What candidates are ranked within."""
    if questions.requests is not None:
        return "each request", questions.requests
    if questions.groups is not None:
        return "each user's rows", questions.groups
    return f"each {_MOST_NEIGHBOURS} rows", pl.int_range(questions.candidates, eager=True) // _MOST_NEIGHBOURS


def _agreement(scores: Floats, rankings: pl.Series) -> Counter[str]:
    """`scores` is [2, candidates]."""
    numbers, counts = user_numbers(rankings, len(rankings)), Counter[str]()
    order = np.argsort(numbers, kind="stable")
    for part in np.split(scores[:, order], np.flatnonzero(np.diff(numbers[order])) + 1, axis=1):
        if part.shape[1] > 1:
            counts.update(agreement(*part))
    return counts


def _metrics(sides: Sequence[_Side], output: _Output, answered: NDArray[np.bool_]) -> tuple[int, list[_Metric]]:
    """Also on how many rows. Both versions are judged by one's labels, which are the file's."""
    pairs = list(zip(sides, output.places, strict=True))
    labelled = [(side.questions, place) for side, place in pairs if place in side.questions.labels]
    if not labelled or any(place not in probabilities(side.features) for side, place in pairs):
        return 0, []
    questions, place = labelled[0]
    if not (counts := counted_rows(questions, place) & pl.Series(answered)).any():
        return 0, []
    labels, weights = questions.labels[place].filter(counts).cast(pl.Int8).to_numpy(), questions.weights.get(place)
    counted = weights_or_ones(None if weights is None else weights.filter(counts).to_numpy(), len(labels))
    users = user_numbers(None if questions.groups is None else questions.groups.filter(counts), len(labels))
    scores = [side.scores[counts.to_numpy(), at] for side, at in pairs]
    a, b = (ratios(labels, each, counted, users) for each in scores)
    if questions.requests is not None:
        requests = user_numbers(questions.requests.filter(counts), len(labels))
        a["request_auc"], b["request_auc"] = (gauc(labels, each, counted, requests) for each in scores)
    reads_the_past = any(side.features.histories or side.features.hits for side in sides)
    directions = _DIRECTIONS | ({"gauc": 0} if reads_the_past else {})
    resamples, leads = Resamples(users), {key: b[key].minus(a[key]) for key in a}
    return len(labels), [
        _Metric(
            key, output.name, [a[key].value, b[key].value, lead.value], resamples.interval(lead), directions.get(key, 0)
        )
        for key, lead in leads.items()
        if lead.value is not None
    ]


def _serving_lines(a: _Side, b: _Side) -> Iterator[str]:
    tallies = a.tally, b.tally
    yield from aligned(
        ["", "A", "B"],
        ["Requests answered", *(f"{len(each.seconds):,}" for each in tallies)],
        ["Requests refused", *(f"{len(each.refused):,}" for each in tallies)],
        ["Unknown ids", *(shown(each.unknown_ids / each.ids if each.ids else None, ".2%") for each in tallies)],
        [
            "Median CPU ms",
            *(shown(1000 * np.median(each.seconds) if each.seconds else None, ".2f") for each in tallies),
        ],
    )
    for letter, *_, tally in (a, b):
        for cause, count in tally.refusals.most_common(_MOST_CAUSES):
            yield f"{letter} refuses {count:,} for: {cause}"
        if (others := len(tally.refusals) - _MOST_CAUSES) > 0:
            yield f"{letter} refuses more, for {others:,} other causes."
        if tally.notes:
            yield stand_ins(tally.notes, f"{letter}'s stand-ins")


def _score_lines(scores: Floats, questions: Questions, answered: NDArray[np.bool_]) -> Iterator[str]:
    (within, rankings), (before, after) = _rankings(questions), scores.mean(axis=1, dtype=np.float64)
    change = f" ({after / before - 1:+.1%})" if before else ""
    yield f"Mean score: {before:.4g} by A, and {after:.4g} by B{change}."
    if counts := _agreement(scores, rankings.filter(answered)):
        pairs, tops = counts["agreeing_pairs"] / counts["pairs"], counts["agreeing_tops"] / counts["rankings"]
        yield f"Rank agreement within {within}: {pairs:.1%} of pairs, and the same top candidate in {tops:.1%}."
    else:
        yield f"Rank agreement: there are no two candidates to rank within {within}."


def _metric_lines(metrics: list[_Metric]) -> Iterator[str]:
    def row(metric: _Metric) -> list[str]:
        values = map(shown, metric.values, (".4f", ".4f", "+.4f"))
        interval = "{:+.4f} to {:+.4f}".format(*metric.interval) if metric.interval else "too few users"
        return [_TITLES[metric.key], *values, interval, ("", "better", "worse")[metric.gain]]

    return aligned(["", "A", "B", "B - A", "95% interval", ""], *map(row, metrics))


def _largest_changes(questions: Questions, scores: Floats) -> Iterator[str]:
    """Of `scores`, which is [2, candidates], with what the output would say of each row."""
    rows = output_rows(questions, {"A": scores[0], "B": scores[1]}).with_row_index("\0row", 1).drop_nans(["A", "B"])
    changed = rows.filter((gap := (pl.col("B") - pl.col("A")).abs()) > TOLERANCE)
    changed = changed.unique(["A", "B"], keep="first", maintain_order=True)
    for row in changed.sort(gap, descending=True, maintain_order=True).head(_MOST_CHANGES).iter_rows(named=True):
        number, before, after = map(row.pop, ("\0row", "A", "B"))
        about = f" ({', '.join(f'{name} {each}' for name, each in row.items())})" if row else ""
        yield f"  {before:.4g} to {after:.4g}, for candidate {number:,}{about}"


def _conclusion(newly_refused: int, is_same: bool, metrics: list[_Metric]) -> tuple[bool, str]:
    if newly_refused:
        return False, f"Don't switch: B refuses {newly_refused:,} of the requests that A answers."
    if is_same:
        return True, "A and B give the same scores."
    better, worse = (", ".join(each.title for each in metrics if each.gain == gain) for gain in (1, -1))
    if better and worse:
        return False, f"It is mixed: B is better by {better}, and worse by {worse}."
    if worse:
        return False, f"Don't switch: B is worse than A, by {worse}."
    if better:
        return True, f"B is better than A, by {better}, and clearly worse by nothing."
    if any(each.interval for each in metrics):
        return True, "These rows show no clear difference in quality between A and B."
    lack = f"labels of at least {FEWEST_USERS} users" if metrics else "labels that count"
    return True, f"The scores differ. To tell which version is better, it takes {lack}."


def _past_read_by(features: Features) -> tuple[object, ...]:
    histories = {(frozenset(each.list_names), each.max_length, each.keeps) for each in features.histories}
    return histories, features.recall.actions, features.recall.counted


def _newly_refused(a: _Side, b: _Side) -> int:
    """A table's rows may make other requests for each version, and then all that B refuses count if any row is lost."""
    if not (np.isnan(b.scores[:, 0]) & ~np.isnan(a.scores[:, 0])).any():
        return 0
    return len(set(b.tally.refused) - set(a.tally.refused)) or len(b.tally.refused)


def _report(path: Path, a: _Side, b: _Side) -> tuple[bool, list[str]]:
    firsts = np.stack([a.scores[:, 0], b.scores[:, 0]])
    answered, lines, metrics, is_same = ~np.isnan(firsts).any(axis=0), list(_serving_lines(a, b)), [], True
    for output in _shared_outputs(a.features, b.features) if answered.any() else ():
        scores = np.stack([side.scores[answered, place] for side, place in zip((a, b), output.places, strict=True)])
        is_same &= bool(differences(*scores).max() <= TOLERANCE)
        of_output = f"Output {output.name}, on" if output.name else "On"
        lines += ["", f"{of_output} the {scores.shape[1]:,} candidates that both scored:"]
        lines += _score_lines(scores, a.questions, answered)
        rows, own = _metrics((a, b), output, answered)
        if own:
            lines += [f"On the {rows:,} with labels:", *_metric_lines(own)]
            metrics += own
    if changes := list(_largest_changes(a.questions, firsts)):
        lines += ["", "The largest changes of `scores`:", *changes]

    lines.append("")
    if any(each.key == "gauc" and not each.direction for each in metrics):
        lines.append(_GAUC_CAUTION)
    if metrics and a.questions.counted is None and not is_config(path):
        lines.append("The file isn't dated, so check that neither version was trained on its rows.")
    if not answered.any():
        if not (count := _newly_refused(a, b)):
            return False, [*lines, "Nothing can be compared, since no candidate was scored by both."]
        return False, [*lines, _conclusion(count, False, [])[1]]
    before, after = firsts[:, answered].mean(axis=1, dtype=np.float64)
    passed, conclusion = _conclusion(_newly_refused(a, b), is_same and not changes, metrics)
    if before > 0 and abs(shift := after / before - 1) > _NOTABLE_SHIFT:
        conclusion += f" B's scores are {abs(shift):.0%} {'higher' if shift > 0 else 'lower'} on average."
    return passed, [*lines, conclusion]


@logging_to_the_terminal(repeats=False)  # The file is read for each version.
def compare(versions: Sequence[tuple[Bundle, Replay]], path: Path, out: Path | None, choices: Choices) -> bool:
    """Whether nothing speaks against the second."""
    if out:
        check_is_no_input(out, *files_of(path, choices))
    if (item := versions[0][0].manifest.features.item_id) and item not in choices.keep and not is_config(path):
        choices = choices._replace(keep=[item, *choices.keep])  # A config's rows have it anyway.
    summaries, lettered = [bundle.summary() for bundle, _ in versions], list(zip("AB", versions, strict=True))
    a, b = (
        _side(letter, *each, path, choices if letter == "A" else choices._replace(keep=()), summaries)
        for letter, each in lettered
    )
    if not len(a.scores) == len(b.scores) == a.questions.candidates:
        raise TableError(f"{path} has a request in which A and B find different numbers of candidates")
    if out:
        columns: dict[str, Any] = {}
        for letter, features, _, scores, _ in (a, b):
            named = {f"_{name}": place for place, name in enumerate(features.output_names)}
            columns |= {f"{letter.lower()}_score{end}": scores[:, at] for end, at in ({"": 0} | named).items()}
        write_table(output_rows(a.questions, columns), out)
    for letter, (bundle, replay) in lettered:
        print(f"{letter} is model {bundle.manifest.model_version}, in {bundle.path}.", *replay.summary())
    passed, lines = _report(path, a, b)
    if a.questions.has_user_keys and _past_read_by(a.features) != _past_read_by(b.features):
        passed, lines[-1] = False, f"{lines[-1]} {_PAST_CAUTION}"
    print("", *lines, sep="\n")
    return passed
