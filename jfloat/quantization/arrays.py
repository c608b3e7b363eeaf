"""`QuantizedArray`, and the invariants between its fields."""

import math
from dataclasses import dataclass, fields
from typing import NoReturn, TypeGuard

import jax
import numpy as np
from jax import Array

from jfloat.formats import FP32
from jfloat.quantization import bit_packing
from jfloat.quantization.quantizer import Quantizer
from jfloat.quantization.serialization import register_with_flax
from jfloat.tiling import Shape, Tiling


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """An array as bit-packed codes and their scales. `quantize` makes one.

    It is a pytree, and its shape follows the leading axes that `vmap` and `scan` add or remove.
    `flax.serialization` saves it, and restores it into a target with the same static fields.

    Args:
        codes: the elements' codes, packed along `axis` with the first in the lowest bits.
        scales: for each block, tile or channel, a float32 or a code of the scale format.
        tensor_scale: a float32 that multiplies every value.
        quantizer: the quantizer that made it.
        dtype: the dtype of the dequantized values.
        axis: the contracting axis of `codes`, where the last is -1.
        row: the shape that `axis` unpacks to. That is one length, none for a scalar, or several
            that were flattened.

    Example:
        >>> packed = jf.quantize(jnp.ones((4, 64)), "mxfp4")
        >>> packed.shape, packed.codes.shape, packed.scales.shape, packed.nbytes
        ((4, 64), (4, 32), (4, 2), 136)
    """

    codes: Array
    scales: Array | None
    tensor_scale: Array | None
    quantizer: Quantizer = jax.tree.static()
    dtype: np.dtype = jax.tree.static()
    axis: int = jax.tree.static()
    row: Shape = jax.tree.static()

    def __post_init__(self) -> None:
        # Flax needs the registration only once there is an instance, to save or as a target.
        register_with_flax(QuantizedArray)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Unpickle through the constructor, so that `__post_init__` runs."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def shape(self) -> Shape:
        """The shape of the dequantized values."""
        axis = len(self.codes.shape) + self.axis
        return (*self.codes.shape[:axis], *self.row, *self.codes.shape[axis + 1 :])

    @property
    def ndim(self) -> int:
        """The number of axes of the dequantized values."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes of the codes and all the scales."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        if not all(hasattr(leaf, "dtype") for leaf in (self.codes, *jax.tree.leaves(self))):
            # The leaves are something else, such as shardings.
            return f"QuantizedArray({self.quantizer.short_name}, {jax.tree.leaves(self)})"
        bits = f", {8 * self.nbytes / self.size:.4g} bits an element" if self.size else ""
        return (
            f"QuantizedArray({self.quantizer.short_name}, shape={self.shape}, dtype={self.dtype}, "
            f"axis={self.axis}, {self.nbytes} bytes{bits})"
        )

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a QuantizedArray holds codes: call jfloat.dequantize for its values")


def is_quantized(node: object) -> TypeGuard[QuantizedArray]:
    """Return whether `node` is a `QuantizedArray`, for use as `is_leaf`."""
    return isinstance(node, QuantizedArray)


def get_tiling(quantized: QuantizedArray) -> Tiling:
    """Return the tiles of `quantized`. Raise if the shapes of its fields are inconsistent."""
    quantizer, row_length = quantized.quantizer, math.prod(quantized.row)
    codes, scales, tensor_scale = quantized.codes, quantized.scales, quantized.tensor_scale
    axis = len(codes.shape) + quantized.axis
    shape = (*codes.shape[:axis], row_length, *codes.shape[axis + 1 :])
    mapped_shape = () if tensor_scale is None else tensor_scale.shape
    is_valid = (
        axis >= 0
        and codes.shape[axis] == bit_packing.get_packed_length(quantizer.format, row_length)
        and mapped_shape == shape[: len(mapped_shape)]
    )
    if is_valid and scales is None:
        return Tiling.from_lengths(shape, dict(list(enumerate(shape))[len(mapped_shape) :]))
    if is_valid and quantizer.scaling and scales is not None and len(scales.shape) == len(shape):
        tile_shape = quantizer.scaling.get_tiling(shape, axis).tile_shape
        # A tile does not extend along an axis that `vmap` added.
        axes = zip(tile_shape, scales.shape, shape, strict=True)
        tiling = Tiling(shape, tuple(1 if count == n else tile for tile, count, n in axes))
        if tiling.tile_counts == scales.shape:
            return tiling
    shapes = [None if leaf is None else leaf.shape for leaf in (codes, scales, tensor_scale)]
    raise ValueError(
        f"the codes, scales and tensor_scale of this {quantizer.name} array must match rows of "
        f"{row_length} along axis {quantized.axis}; got shapes {shapes}: map or slice a "
        "QuantizedArray only along leading axes that no scale spans"
    )


def check_fields(quantized: QuantizedArray) -> None:
    """Raise unless the shapes and dtypes of the fields are those that the quantizer produces."""
    get_tiling(quantized)
    quantizer, float32 = quantized.quantizer, np.dtype(np.float32)
    expected = [bit_packing.get_packed_dtype(quantizer.format)]
    if (scale_format := quantizer.scale_format) is not None:
        expected.append(float32 if scale_format == FP32 else scale_format.code_dtype)
    expected += [float32] * quantizer.has_tensor_scale
    expected.append(quantizer.get_result_dtype(quantized.dtype))
    actual = [leaf.dtype for leaf in jax.tree.leaves(quantized)] + [quantized.dtype]
    if actual != expected:
        raise ValueError(
            f"the arrays and the dtype of this {quantizer.name} array must be "
            f"{', '.join(map(str, expected))}; got {', '.join(map(str, actual))}: a jax.tree.map "
            "that casts must treat each QuantizedArray as a leaf, with is_leaf"
        )
