"""Matrix products from tiles."""

from dinserve.kernels.jit import inlined
from dinserve.kernels.simd import Bf16, Pointer, Tile, fma, fma_pairs, load, splat, store

Sums = tuple[Tile, Tile, Tile, Tile]


@inlined
def multiply_add(tile: Tile, scalar: float, total: Tile, bf16: Bf16) -> Tile:
    if bf16 is None:
        return fma(tile, splat(scalar), total)
    return fma_pairs(tile, splat(scalar), total)


@inlined
def multiply(
    sums: Sums,
    tiles: Pointer,
    tile_stride: int,
    scalars: Pointer,
    scalar_strides: tuple[int, int],
    depth: int,
    bf16: Bf16,
) -> Sums:
    """sums[i] + the sum over d < depth of scalars[i, d] * tiles[d]."""
    first, second, third, fourth = sums
    across, along = scalar_strides
    for step in range(depth):
        tile = load(tiles + step * tile_stride)
        quad = scalars + step * along
        first = multiply_add(tile, quad[0], first, bf16)
        second = multiply_add(tile, quad[across], second, bf16)
        third = multiply_add(tile, quad[2 * across], third, bf16)
        fourth = multiply_add(tile, quad[3 * across], fourth, bf16)
    return first, second, third, fourth


@inlined
def store_sums(out: Pointer, stride: int, sums: Sums) -> None:
    store(out, sums[0])
    store(out + stride, sums[1])
    store(out + 2 * stride, sums[2])
    store(out + 3 * stride, sums[3])
