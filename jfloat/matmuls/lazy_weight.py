"""`LazyWeight`: a packed weight that is dequantized only inside the matmul that uses it."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfloat import arithmetic
from jfloat.quantization import (
    QuantizedArray,
    Quantizer,
    RangePolicy,
    check_fields,
    dequantize,
    round_down_to_power_of_two,
    unpack_values,
)
from jfloat.scaled_array import ScaledArray, get_compute_dtype
from jfloat.tiling import Shape

type LayoutOperation = tuple[Callable[..., Array], tuple[Hashable, ...]]
"""A function such as `lax.transpose`, and its arguments after the array."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LazyWeight:
    """A `QuantizedArray`, and changes of layout and dtype that have not been applied to it yet."""

    packed: QuantizedArray
    operations: tuple[LayoutOperation, ...] = jax.tree.static(default=())
    requested_dtype: np.dtype | None = jax.tree.static(default=None)
    """The dtype that the model converted it to. A matmul ignores it, to avoid rounding twice."""

    @functools.cached_property
    def shape(self) -> Shape:
        """The shape after `operations`."""
        values = jax.ShapeDtypeStruct(self.packed.shape, self.packed.dtype)
        return jax.eval_shape(lambda x: self._apply_operations(x), values).shape

    @property
    def ndim(self) -> int:
        """The number of axes after `operations`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype that the model sees."""
        return self.packed.dtype if self.requested_dtype is None else self.requested_dtype

    @property
    def mT(self) -> LazyWeight:
        """The weight with its last two axes swapped."""
        return self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def transpose(self, axes: tuple[int, ...]) -> LazyWeight:
        """Defer a transpose."""
        return self.defer((lax.transpose, (axes,)))

    def reshape(self, shape: Shape) -> LazyWeight:
        """Defer a reshape."""
        return self.defer((lax.reshape, (shape,)))

    def defer(self, *operations: LayoutOperation) -> LazyWeight:
        """Append to `operations`."""
        return replace(self, operations=(*self.operations, *operations))

    def dequantize(self) -> Array:
        """Return the values after `operations`, in the packed array's own dtype."""
        return self._apply_operations(dequantize(self.packed))

    def to_operand(self, other_dtype: np.dtype) -> ScaledArray:
        """Dequantize for a matmul whose other operand has `other_dtype`: to match it, if exact."""
        quantizer, tensor_scale = self.packed.quantizer, self.packed.tensor_scale
        own_dtype = get_compute_dtype(quantizer.format, quantizer.scale_precision)
        if not own_dtype == other_dtype == jnp.bfloat16 or (
            tensor_scale is not None and tensor_scale.ndim
        ):
            return ScaledArray(self.dequantize())
        operand = _dequantize_to_bfloat16(self.packed)
        return replace(operand, elements=self._apply_operations(operand.elements))

    def _apply_operations(self, x: Array) -> Array:
        for function, arguments in self.operations:
            x = function(x, *arguments)
        return x


type MatmulInput = Array | LazyWeight


@jax.jit
def _dequantize_to_bfloat16(packed: QuantizedArray) -> ScaledArray:
    """Multiply in only the power of two of the tensor scale, so that the values fit bfloat16."""
    check_fields(packed)
    remainder, bfloat16 = None, np.dtype(jnp.bfloat16)
    if packed.tensor_scale is not None:
        tensor_scale = lax.stop_gradient(packed.tensor_scale)
        power = round_down_to_power_of_two(tensor_scale)
        remainder = arithmetic.divide(tensor_scale, power)
        packed = replace(packed, tensor_scale=power)
    values = unpack_values(replace(packed, dtype=bfloat16), bfloat16, RangePolicy.EXACT)
    return ScaledArray(values, tensor_scale=remainder)


def dequantize_if_lazy(x: MatmulInput) -> Array:
    """Return `x` as an array, without a second rounding to the dtype that the model asked for."""
    return x.dequantize() if isinstance(x, LazyWeight) else x


def check_block_axis(weight_name: str, quantizer: Quantizer, is_axis_contracted: bool) -> None:
    """Raise if a packed weight's blocks do not run along the contracting axis, as hardware's do."""
    if quantizer.scale_format and not (is_axis_contracted or quantizer.has_2d_blocks):
        raise ValueError(
            f"{weight_name} must have its blocks along the contracting axis; got {quantizer.name} "
            "packed along another axis: quantize it with axis=0 for a Flax kernel or axis=-1 for a "
            "PyTorch weight, or dequantize it first"
        )
