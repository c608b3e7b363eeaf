"""`ScaledArray`: a quantized array between the pipeline that made it and whatever consumes it."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat import float32 as f32
from jfloat.formats import Format
from jfloat.tiling import Tiling

_BFLOAT16_PRECISION = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ScaledArray:
    """The values `elements * scales * tensor_scale`. A missing scale is 1.

    `ScaledArray(x)` is an array that is not quantized. `QuantizedArray` is the bit-packed form.
    """

    elements: Array
    """Floats, or unsigned codes of `format`. They are in the tiled layout if there is a tiling."""
    scales: Array | None = None
    """A float for each tile, which broadcasts over `elements`."""
    tensor_scale: Array | None = None
    """A float32 scalar."""
    tiling: Tiling | None = jax.tree.static(default=None)
    format: Format | None = jax.tree.static(default=None)
    scale_precision: int = jax.tree.static(default=0)
    """The largest number of significant bits in any of `scales`, or 0 if there are none."""

    @property
    def is_encoded(self) -> bool:
        """Whether `elements` are codes."""
        return jnp.issubdtype(self.elements.dtype, jnp.integer)

    @property
    def is_compressed(self) -> bool:
        """Whether the values take a kernel to compute, as opposed to being stored."""
        return self.is_encoded or self.scales is not None

    @property
    def compute_dtype(self) -> np.dtype:
        """The narrowest dtype that represents `elements * scales`. Matrix units prefer 16 bits."""
        if self.format is None:
            return self.elements.dtype
        return get_compute_dtype(self.format, self.scale_precision)

    def decode_elements(self) -> Array:
        """Return the elements as float32, in their current layout."""
        if self.format is not None and self.is_encoded:
            return self.format.decode_low_bits(self.elements)
        return f32.from_dtype(self.elements)

    def merge_tiles(self, tiles: Array) -> Array:
        """Convert an array in the layout of `elements` to the shape that was quantized."""
        return tiles if self.tiling is None else self.tiling.merge(tiles)

    def multiply_tile_scales(self) -> Array:
        """Return `elements * scales` as `compute_dtype`, in the shape that was quantized."""
        if self.scales is None and self.elements.dtype == self.compute_dtype:
            return self.merge_tiles(self.elements)
        values = self.decode_elements()
        if self.scales is not None:
            values *= f32.from_dtype(self.scales)
        return f32.to_dtype(self.merge_tiles(values), self.compute_dtype)

    def expand(self) -> ScaledArray:
        """Return the same values, with the tile scales multiplied into the elements."""
        return replace(self, elements=self.multiply_tile_scales(), scales=None, tiling=None)


def get_compute_dtype(format: Format, scale_precision: int) -> np.dtype:
    """Return the narrowest dtype for elements of `format` times scales of that precision."""
    # A scale with one significant bit is a power of two, which adds none to the product.
    is_product_exact = (
        scale_precision <= 1 or format.precision + scale_precision <= _BFLOAT16_PRECISION
    )
    if is_product_exact and format.fits_in(jnp.bfloat16):
        return np.dtype(jnp.bfloat16)
    if scale_precision == 0 and format.fits_in(jnp.float16):
        return np.dtype(jnp.float16)
    return np.dtype(jnp.float32)


def multiply_tensor_scales(sums: Array, *operands: ScaledArray) -> Array:
    """Multiply the result of a matmul by the tensor scales of its `operands`."""
    for operand in operands:
        if operand.tensor_scale is not None:
            sums *= operand.tensor_scale.astype(sums.dtype)
    return sums
