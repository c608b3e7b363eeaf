"""Tiles: the sets of elements that share a scale. A block, a channel or a tensor is one tile."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

type Shape = tuple[int, ...]


class Tiling(NamedTuple):
    """A partition of an array into tiles of one shape. Tiles at the edges may be partial.

    In the *tiled layout*, each axis is split into a tile index and an offset within the tile, so
    that a scale broadcasts over its tile. A [4, 64] array in [1, 32] tiles becomes [4, 2, 32].
    """

    shape: Shape
    tile_shape: Shape

    @classmethod
    def from_lengths(cls, shape: Shape, tile_lengths: Mapping[int, int]) -> Tiling:
        """Create tiles that have the given length along some axes, and 1 along the others."""
        lengths = (min(tile_lengths.get(axis, 1), length) for axis, length in enumerate(shape))
        return cls(shape, tuple(max(length, 1) for length in lengths))

    @classmethod
    def from_single_tile(cls, shape: Shape) -> Tiling:
        """Create one tile for the whole array."""
        return cls.from_lengths(shape, dict(enumerate(shape)))

    @property
    def tile_counts(self) -> Shape:
        """The number of tiles along each axis."""
        return tuple(-(-n // tile) for n, tile in zip(self.shape, self.tile_shape, strict=True))

    @property
    def padded_shape(self) -> Shape:
        """`shape`, rounded up to whole tiles."""
        return tuple(n * tile for n, tile in zip(self.tile_counts, self.tile_shape, strict=True))

    @property
    def offset_axes(self) -> tuple[int, ...]:
        """The axes of the tiled layout that run within a tile."""
        return tuple(axis for axis, (_, is_offset) in enumerate(self._tiled_axes) if is_offset)

    @property
    def _tiled_axes(self) -> list[tuple[int, bool]]:
        """For each axis of the tiled layout, its length and whether it is an offset."""
        axes = []
        for count, tile in zip(self.tile_counts, self.tile_shape, strict=True):
            axes += [(count, False)] * (count != 1 or tile == 1) + [(tile, True)] * (tile > 1)
        return axes

    def split(self, x: Array) -> Array:
        """Convert `x` to the tiled layout. Partial tiles are padded with zeros."""
        padding = [(0, end - n) for n, end in zip(self.shape, self.padded_shape, strict=True)]
        return jnp.pad(x, padding).reshape([length for length, _ in self._tiled_axes])

    def merge(self, tiles: Array) -> Array:
        """Convert `tiles` from the tiled layout, and remove the padding."""
        return lax.slice(tiles.reshape(self.padded_shape), (0,) * len(self.shape), self.shape)

    def align(self, per_tile: Array) -> Array:
        """Reshape an array with an entry for each tile, so that it broadcasts over `split(x)`."""
        return per_tile.reshape([1 if is_offset else n for n, is_offset in self._tiled_axes])


def split_axis(x: Array, axis: int, chunk_length: int) -> Array:
    """Split `axis` into [chunks, chunk_length]. The last chunk is padded with zeros."""
    count = -(-x.shape[axis] // chunk_length)
    padding = [(0, count * chunk_length - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding).reshape(*x.shape[:axis], count, chunk_length, *x.shape[axis + 1 :])


def merge_axis(chunks: Array, axis: int, length: int) -> Array:
    """Invert `split_axis`, for an axis that had `length` entries."""
    shape = chunks.shape
    merged = chunks.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    return lax.slice_in_dim(merged, 0, length, axis=axis)
