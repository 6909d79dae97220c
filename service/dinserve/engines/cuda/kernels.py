"""The Triton kernels. They take no run-time integers, so that no batch size can cause a new compilation."""

import triton
import triton.language as tl

from dinserve.bundle.fused_weights import Activation
from dinserve.bundle.job import COUNT, POSITION

PAIRS = tl.constexpr(64)
"""In a tile. A request's pairs are numbered by candidate, then entry, and start a new tile."""
CHUNK = tl.constexpr(32)
"""A layer's values are a tuple of [PAIRS, CHUNK] tiles, so that any width fits in shared memory."""
ROWS = tl.constexpr(32)

# A request's row in the table of requests.
FIRST_CANDIDATE, FIRST_ENTRY, LENGTH, PAIR_COUNT, FIRST_TILE, REQUEST_FIELDS = map(tl.constexpr, range(6))

_NONE, _LEAKY, _SIGMOID, _GATED, _ROW_GATED, _LEAKY_BY_POSITION, _ROW_NORMED = (
    tl.constexpr(int(each)) for each in Activation
)
_COUNT, _POSITION = tl.constexpr(COUNT), tl.constexpr(POSITION)
_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def _round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _dot(values: tl.tensor, weights: tl.tensor, sums: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    if precision == "fp32":  # Three TF32 products recover float32's digits. One keeps only three of them.
        sums = tl.dot(values, weights, sums, input_precision="tf32x3")
    elif _INTERPRETED & (precision == "bf16"):  # It can neither round to bfloat16 nor multiply in it.
        sums = tl.dot(_round_to_bfloat16(values), _round_to_bfloat16(weights), sums)
    else:
        half: tl.constexpr = tl.float16 if precision == "fp16" else tl.bfloat16
        sums = tl.dot(values.to(half), weights.to(half), sums)
    return sums


@triton.jit
def _activate(
    x: tl.tensor, shapes: tl.tensor, stride: tl.constexpr, positions: tl.tensor, kind: tl.constexpr
) -> tl.tensor:
    """`shapes` points at the chunk's units in the first row of the layer's shape."""
    if kind == _LEAKY:
        x = tl.where(x > 0, x, x * tl.load(shapes))
    elif kind == _LEAKY_BY_POSITION:
        x = tl.where(x > 0, x, x * tl.load(shapes + positions[:, None] * stride))
    elif (kind == _SIGMOID) | (kind == _GATED):
        gate = tl.sigmoid(x * tl.load(shapes + 2 * stride) + tl.load(shapes + 3 * stride))
        gate = tl.load(shapes) + tl.load(shapes + stride) * gate
        x = x * gate if kind == _GATED else gate
    return x


@triton.jit
def _activate_by_row(
    values: tl.tuple, shapes: tl.tensor, stride: tl.constexpr, units: tl.constexpr, kind: tl.constexpr
) -> tl.tuple:
    lanes = tl.arange(0, CHUNK)[None, :]
    mean = tl.zeros([PAIRS, 1], tl.float32)
    spread = tl.zeros([PAIRS, 1], tl.float32)
    for chunk in tl.static_range(len(values)):
        mean += tl.sum(values[chunk], 1, keep_dims=True) / units  # Units past the last are zeros.
    for chunk in tl.static_range(len(values)):
        centred = tl.where(lanes + chunk * CHUNK < units, values[chunk] - mean, 0.0)
        spread += tl.sum(centred * centred + tl.load(shapes + chunk * CHUNK + 3 * stride), 1, keep_dims=True)
    results = ()
    for chunk in tl.static_range(len(values)):
        x = (values[chunk] - mean) / tl.sqrt(spread)
        if kind == _ROW_GATED:
            gate = tl.load(shapes + chunk * CHUNK + stride) * tl.sigmoid(x)
            x = values[chunk] * (tl.load(shapes + chunk * CHUNK) + gate)
        else:
            x = tl.where(lanes + chunk * CHUNK < units, x * units**0.5, 0.0)
        results = results + (x,)
    return results


@triton.jit
def _layer(
    values: tl.tuple,
    parameters: tl.tensor,
    positions: tl.tensor,
    precision: tl.constexpr,
    units: tl.constexpr,
    kind: tl.constexpr,
    weights_at: tl.constexpr,
    bias_at: tl.constexpr,
    shapes_at: tl.constexpr,
) -> tl.tuple:
    """The last three are offsets into the parameters, whose rows are padded to whole chunks."""
    stride: tl.constexpr = (units + CHUNK - 1) // CHUNK * CHUNK
    lanes = tl.arange(0, CHUNK)[None, :]
    block = parameters + weights_at + tl.arange(0, CHUNK)[:, None] * stride + lanes
    shapes = parameters + shapes_at + lanes
    sums = ()
    for _ in tl.static_range(0, stride, CHUNK):
        sums = sums + (tl.zeros([PAIRS, CHUNK], tl.float32),)
    for chunk in tl.static_range(len(values)):  # Outermost, so that each input's registers come free in turn.
        grown = ()
        for unit in tl.static_range(0, stride, CHUNK):
            weights = tl.load(block + chunk * CHUNK * stride + unit)
            grown = grown + (_dot(values[chunk], weights, sums[unit // CHUNK], precision),)
        sums = grown
    results = ()
    for unit in tl.static_range(0, stride, CHUNK):
        x = sums[unit // CHUNK] + tl.load(parameters + bias_at + unit + lanes)
        results = results + (_activate(x, shapes + unit, stride, positions, kind),)
    if (kind == _ROW_GATED) | (kind == _ROW_NORMED):
        results = _activate_by_row(results, shapes, stride, units, kind)
    return results


@triton.jit
def score_pairs(
    inputs: tl.tensor,
    entries: tl.tensor,
    requests: tl.tensor,
    request_of_tile: tl.tensor,
    parameters: tl.tensor,
    query_columns: tl.tensor,
    scores: tl.tensor,
    input_stride: tl.constexpr,
    entry_stride: tl.constexpr,
    query_width: tl.constexpr,
    key_width: tl.constexpr,
    product_width: tl.constexpr,
    plan: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """One tile of pairs through the whole MLP. The first layer's inputs are q, k and q*k."""
    tile = tl.program_id(0)
    request = requests + tl.load(request_of_tile + tile) * REQUEST_FIELDS
    length = tl.load(request + LENGTH)
    pairs = (tile - tl.load(request + FIRST_TILE)) * PAIRS + tl.arange(0, PAIRS)
    pairs = tl.minimum(pairs, tl.load(request + PAIR_COUNT) - 1)  # The tile's tail repeats the last pair.
    candidate = inputs + (tl.load(request + FIRST_CANDIDATE) + pairs // length) * input_stride
    entry = entries + (tl.load(request + FIRST_ENTRY) + pairs % length) * entry_stride
    positions = tl.load(entry + entry_stride + _POSITION).to(tl.int32)

    lanes = tl.arange(0, CHUNK)[None, :]
    queries = ()
    keys = ()
    products = ()
    for start in tl.static_range(0, query_width, CHUNK):
        columns = tl.load(query_columns + start + lanes, start + lanes < query_width, 0)
        queries = queries + (tl.load(candidate[:, None] + columns, start + lanes < query_width, 0.0),)
    for start in tl.static_range(0, key_width, CHUNK):
        keys = keys + (tl.load(entry[:, None] + start + lanes, start + lanes < key_width, 0.0),)
    for start in tl.static_range(0, product_width, CHUNK):
        products = products + (queries[start // CHUNK] * keys[start // CHUNK],)
    values = queries + keys + products
    for at in tl.static_range(0, len(plan), 5):  # The plan is each layer's last five arguments, in a row.
        values = _layer(
            values, parameters, positions, precision, plan[at], plan[at + 1], plan[at + 2], plan[at + 3], plan[at + 4]
        )
    tl.store(scores + tile * PAIRS + tl.arange(0, PAIRS), tl.sum(tl.where(lanes == 0, values[0], 0.0), 1))


@triton.jit
def pool_keys(
    inputs: tl.tensor,
    entries: tl.tensor,
    requests: tl.tensor,
    request_of_candidate: tl.tensor,
    scores: tl.tensor,
    input_stride: tl.constexpr,
    entry_stride: tl.constexpr,
    interest_start: tl.constexpr,
    key_width: tl.constexpr,
    softmax: tl.constexpr,
) -> None:
    """One chunk of one candidate's interest, from its pairs' scores."""
    candidate = tl.program_id(0)
    request = requests + tl.load(request_of_candidate + candidate) * REQUEST_FIELDS
    length = tl.load(request + LENGTH)
    scores += tl.load(request + FIRST_TILE) * PAIRS + (candidate - tl.load(request + FIRST_CANDIDATE)) * length
    entries += tl.load(request + FIRST_ENTRY) * entry_stride
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)

    highest = tl.full([ROWS], float("-inf"), tl.float32)
    if softmax:
        start = length * 0
        while start < length:
            at = start + tl.arange(0, ROWS)
            highest = tl.maximum(highest, tl.load(scores + at, at < length, float("-inf")))
            start += ROWS
    sums = tl.zeros([ROWS, CHUNK], tl.float32)
    totals = tl.zeros([ROWS], tl.float32)
    top = tl.max(highest)
    start = length * 0
    while start < length:
        at = start + tl.arange(0, ROWS)
        if softmax:
            weights = tl.exp(tl.load(scores + at, at < length, float("-inf")) - top)
        else:
            weights = tl.load(scores + at, at < length, 0.0)
        weights *= tl.load(entries + (at + 1) * entry_stride + _COUNT, at < length, 0.0)
        inside = (at < length)[:, None] & (columns < key_width)[None, :]
        sums += weights[:, None] * tl.load(entries + at[:, None] * entry_stride + columns[None, :], inside, 0.0)
        totals += weights
        start += ROWS
    interest = tl.sum(sums, 0)
    if softmax:
        interest /= tl.where(length > 0, tl.sum(totals), 1.0)
    out = inputs + candidate * input_stride + interest_start + columns
    tl.store(out, interest, columns < tl.where(length > 0, key_width, 0))


@triton.jit
def resolve_references(
    matrix: tl.tensor,
    row_count: tl.tensor,
    places: tl.tensor,
    tables: tl.tensor,
    stride: tl.constexpr,
    widest: tl.constexpr,
) -> None:
    """Replaces references (see job.py) by rows. A place is a column, a width, and a table's start in `tables`."""
    place = places + tl.program_id(1) * 3
    width = tl.load(place + 1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    vectors = matrix + rows * stride + tl.load(place)
    first = tl.load(vectors, rows < tl.load(row_count), 0.0)
    is_reference = first != first
    numbers = tl.load(vectors + 1, is_reference, 0.0).to(tl.int32, bitcast=True)
    lanes = tl.arange(0, widest)[None, :]
    wanted = is_reference[:, None] & (lanes < width)
    found = tl.load(tables + tl.load(place + 2) + numbers[:, None].to(tl.int64) * width + lanes, wanted)
    tl.debug_barrier()  # Other threads may not yet have read the reference that this overwrites.
    tl.store(vectors[:, None] + lanes, found, wanted)
