"""Matrix products from tiles."""

from dinserve.arrays import Floats
from dinserve.kernels.activations import constant
from dinserve.kernels.jit import inlined, kernel
from dinserve.kernels.simd import QUAD, TILE, Pointer, Tile, address, fma, load, splat, store

Sums = tuple[Tile, Tile, Tile, Tile]


@inlined
def multiply(
    sums: Sums,
    tiles: Pointer,
    tile_stride: int,
    scalars: Pointer,
    scalar_strides: tuple[int, int],
    depth: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """out[i] = sums[i] + the sum over d < depth of scalars[i, d] * tiles[d], for QUAD tiles of output."""
    first, second, third, fourth = sums
    across, along = scalar_strides
    for step in range(depth):
        tile = load(tiles + step * tile_stride)
        quad = scalars + step * along
        first = fma(tile, splat(quad[0]), first)
        second = fma(tile, splat(quad[across]), second)
        third = fma(tile, splat(quad[2 * across]), third)
        fourth = fma(tile, splat(quad[3 * across]), fourth)
    store(out, first)
    store(out + out_stride, second)
    store(out + 2 * out_stride, third)
    store(out + 3 * out_stride, fourth)


@kernel
def product(left: Floats, strides: tuple[int, int], right: Floats, out: Floats) -> None:
    """out = left @ right, where `strides` step through the rows and columns of `left`, in floats.

    `out` is at least QUAD by TILE. Its last blocks overlap those before them, so that none is partial.
    """
    (rows, width), zero = out.shape, constant(0)
    for next_row in range(0, rows, QUAD):
        for next_column in range(0, width, TILE):
            row, column = min(next_row, rows - QUAD), min(next_column, width - TILE)
            multiply(
                (zero, zero, zero, zero), address(right) + column, width, address(left) + row * strides[0], strides,
                len(right), address(out) + (row * width + column), width,
            )  # fmt: skip
