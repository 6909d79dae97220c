"""What `dinserve inspect` prints."""

import json
from datetime import UTC, datetime

from dinserve.bundle.features import Attention, DenseFeature, Feature, Features, FusedUnit, History, MultiIdFeature
from dinserve.bundle.features.recall import in_words
from dinserve.bundle.reader import Bundle, Manifest
from dinserve.bundle.summary import Distribution, Histogram, Period
from dinserve.scoring.sampling import example_request

_USER = "Under user, where they are computed once for a request, or under candidates"
_EITHER = "Under user or candidates"
_CODINGS = {"rows": "row numbers of", "vocabulary": "a vocabulary into", "hash": "hashed into"}


def _feature(feature: Feature) -> str:
    if isinstance(feature, DenseFeature):
        noun = "whole number" if feature.whole else "number"
        return (f"a {noun}" if feature.width == 1 else f"{feature.width} {noun}s") + ", raw" * bool(feature.scaling)
    if feature.kind == "weights":
        return "a number for each id of its list"
    if feature.kind == "map":
        return "an object from ids to numbers"
    if feature.coding.kind == "buckets":
        return f"a number, put in one of {len(feature.coding.boundaries) + 1} buckets"
    coding = f"{_CODINGS[feature.coding.kind]} table {feature.table}"
    if isinstance(feature, MultiIdFeature):
        weights = f", weighted by {feature.weighted_by}" if feature.weighted_by else ""
        most = f"the {feature.keeps}" if feature.keeps else "up to"
        use = f"padded on the {feature.padding}" if feature.pooling == "none" else f"pooled by {feature.pooling}"
        return f"{most} {feature.max_length} ids{weights}, {use}: {coding}"
    return f"id: {coding}"


def _history(history: History) -> str:
    kept = "oldest" if history.keeps == "first" else "newest"
    text = f"Under history, oldest first (the {kept} {history.max_length} are kept"
    if not history.keeps:
        text += ", with a note, since training's cut isn't known"
    if history.padding == "left":
        text += "; the model pads on the left"
    if history.length_from:
        text += f"; the length of {history.length_from} says how many are attended"
    return text + ")"


def _attention(manifest: Manifest) -> dict[str, str]:
    features = manifest.features
    units: list[tuple[Attention | FusedUnit, str]] = [
        (each, f"query {', '.join(each.query)}") for each in features.attention
    ]
    if features.graph:
        units += [(each, f"over {each.history or 'a list'}") for each in features.graph.units]
    return {
        unit.name: f"{text}; {'' if unit.softmax else 'no '}softmax; "
        + ("fused kernel" if f"folded/{unit.name}" in manifest.files else "ONNX only")
        for unit, text in units
    }


def _spread(histogram: Histogram) -> str:
    numbers = map(histogram.quantile, (0.05, 0.5, 0.95))
    return " / ".join(f"{each:,.0f}" if abs(each) >= 1000 else f"{each:.4g}" for each in numbers)


def _distribution(training: Distribution, test: Distribution | None) -> str:
    parts = [f"length {_spread(training.lengths)}"] if training.lengths else []
    parts += [_spread(training.numbers)] if training.numbers else []
    if commonest := list(training.ids.items())[:3]:
        parts.append("commonest " + ", ".join(f"{id_!r:.40} {share:.1%}" for id_, share in commonest))
    for name, share, later in (
        ("null", training.null, test and test.null),
        ("unknown", training.unknown, test and test.unknown),
    ):
        if share or later:
            parts.append(f"{share or 0:.1%} {name}" + (f" ({later:.1%} in the test)" if later is not None else ""))
    return "; ".join(parts) or "no nulls or unknown ids"


def _training_rows(training: Period, test: Period | None, features: Features) -> dict[str, dict[str, str]]:
    first, last = (f"{datetime.fromtimestamp(each, UTC):%Y-%m-%d}" for each in (training.first, training.last))
    title = f"In its {training.rows:,} training rows, from {first} to {last} (numbers at 5% / 50% / 95%)"
    meanings = {each.times.name: "ages in seconds" for each in features.histories if each.times}
    meanings |= {each.map: "the candidate's count" for each in features.hits.values()}
    later = test.features if test else {}
    rows = {name: _distribution(each, later.get(name)) for name, each in training.features.items()}
    rows |= {name: f"{what} {rows[name]}" for name, what in meanings.items()}
    names = [f"scores of {name}" for name in features.output_names] or ["its scores"]
    return {title: rows | {name: _spread(each) for name, each in zip(names, training.scores, strict=True)}}


def describe(bundle: Bundle) -> str:
    """Also checks every file."""
    manifest, features = bundle.manifest, bundle.manifest.features
    megabytes = {role: len(bundle.map(role)) / 1e6 for role in manifest.files if role not in manifest.left_out}

    def place(role: str) -> str:
        return f"{megabytes[role]:,.2f} MB" if role in megabytes else "in Redis"

    sections: dict[str, dict[str, str]] = {}
    for each in sorted(features.sent_inputs, key=lambda each: each.name not in features.user):
        sections.setdefault(_USER if each.name in features.user else _EITHER, {})[each.name] = _feature(each)
    for history in features.histories:
        sections.setdefault(_history(history), {}).update({each.name: _feature(each) for each in history.lists})
        if history.times:
            sections[_history(history)][history.times.name] = 'Unix time in seconds, with the current time as "now"'
    sections["Attention"] = _attention(manifest)
    sections["The model's own graph"] = features.graph.summary if features.graph else {}
    sections["Tables"] = {
        name: f"{table.rows:,} x {table.width}, {place(f'table/{name}')}" for name, table in features.tables.items()
    }
    if features.catalogue:
        title = f"Catalogue of {manifest.count('catalogue_index'):,} items ({place('catalogue')}), which can supply"
        sections[title] = {f"by {key}": ", ".join(names) for key, names in features.from_catalogue.items()}
    lines = [
        f"Model {manifest.model_version}: {manifest.description}",
        f"A version of {manifest.model}, with weights {manifest.weights_digest}",
        f"Format version {manifest.format_version}, {sum(megabytes.values()):,.2f} MB, checksums match",
        f"It is {manifest.verification}.",
        in_words(features),
    ]
    calibrated = {place: f"calibrated {each.description}" for place, each in bundle.calibrations().items()}
    sections['Outputs, of which the first gives "scores"'] = {
        each.name: f"a probability, {calibrated.get(place, 'not calibrated')}" if each.is_probability else "a value"
        for place, each in enumerate(features.outputs)
    }
    if calibrated and not features.outputs:
        lines.append(f"Its scores are {calibrated[0]}.")
    if summary := bundle.summary():
        sections |= _training_rows(summary.training, summary.test, features)
    for title, rows in sections.items():
        if rows:
            width = max(map(len, rows))
            lines += ["", title, *(f"  {name:{width}}  {text}" for name, text in rows.items())]
    return "\n".join([*lines, "", "Example request", json.dumps(example_request(features), ensure_ascii=False)])
