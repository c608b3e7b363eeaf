"""Read the NF4 weights of bitsandbytes."""

import json
import math
from typing import NamedTuple

import numpy as np

from jfloat import validation
from jfloat.checkpoint.lazy_tree import ArraySpec, LazyLeaf
from jfloat.checkpoint.safetensors_io import FLOAT32, UINT8
from jfloat.pytrees import PyTree
from jfloat.quantization import Blocks, QuantizedArray, Quantizer, as_quantizer

_STATE_INFIX = ".quant_state.bitsandbytes__"
_MAX_STATE_BYTES = 2**16


class _QuantState(NamedTuple):
    shape: tuple[int, ...]
    block_size: int
    nested_offset: float | None
    """`None` unless the scales are quantized too, in blocks of `nested_block_size`."""
    nested_block_size: int = 1


def pop_weights(tensors: dict[str, LazyLeaf], skip_other_types: bool) -> dict[str, LazyLeaf]:
    """Return each weight by name, and remove its tensors from `tensors`."""
    state_names = [name.rpartition(_STATE_INFIX) for name in tensors if _STATE_INFIX in name]
    try:
        return {
            name: _pop_weight(name, quant_type, tensors)
            for name, _, quant_type in state_names
            if quant_type == "nf4" or not skip_other_types
        }
    except KeyError as error:
        raise ValueError(
            f"it has part of a quantized weight, but {error} is missing. If the file is one of "
            "several shards, pass their directory"
        ) from None


def _pop_weight(name: str, quant_type: str, tensors: dict[str, LazyLeaf]) -> LazyLeaf:
    def pop_vector(suffix: str, dtype: np.dtype, length: int) -> LazyLeaf:
        tensor, expected = tensors.pop(name + suffix), ArraySpec(dtype, (length,))
        if tensor.spec != expected:
            raise ValueError(f"tensor {name + suffix!r} must be {expected}; got {tensor.spec}")
        return tensor

    nf4 = as_quantizer("nf4")
    state_tensor = tensors.pop(name + _STATE_INFIX + quant_type)
    shape, block_size, nested_offset, nested_block_size = _read_quant_state(name, state_tensor)
    if quant_type != "nf4" or not np.array_equal(
        pop_vector(".quant_map", FLOAT32, 16).read(), nf4.format.values()
    ):
        raise ValueError(
            f"NF4 is the only supported bitsandbytes type; {name!r} has another quant_map"
        )
    codes, size = tensors.pop(name), math.prod(shape)
    # Only the size is checked, because sharded training stores the bytes in a wider dtype.
    if codes.array_specs[0].nbytes != -(-size // 2):
        raise ValueError(
            f"tensor {name!r} must have 4 bits for each element of shape {shape}; got {codes.spec}"
        )
    block_count = -(-size // block_size)
    absmax = pop_vector(".absmax", FLOAT32 if nested_offset is None else UINT8, block_count)
    if nested_offset is not None:
        nested_values = pop_vector(".nested_quant_map", FLOAT32, 256)
        nested_absmax = pop_vector(".nested_absmax", FLOAT32, -(-block_count // nested_block_size))

    # Blocks run through the flattened tensor, so they align with rows only if they divide them.
    is_aligned = bool(shape) and shape[-1] > 0 and shape[-1] % math.lcm(block_size, 2) == 0
    leading_shape, row_shape = (shape[:-1], shape[-1:]) if is_aligned else ((), shape)
    code_spec = ArraySpec(UINT8, (*leading_shape, -(-math.prod(row_shape) // 2)))
    scale_spec = ArraySpec(FLOAT32, (*leading_shape, -(-math.prod(row_shape) // block_size)))
    quantizer = Quantizer(nf4.format, Blocks(block_size, "fp32", reciprocal=True), nf4.rounding)

    def build_weight(codes: PyTree, scales: PyTree) -> QuantizedArray:
        return QuantizedArray(codes, scales, None, quantizer, FLOAT32, -1, row_shape)

    def read_weight() -> QuantizedArray:
        code_pairs = codes.read().reshape(-1).view(UINT8).reshape(code_spec.shape)
        scales = absmax.read()
        if nested_offset is not None:
            nested_scales = nested_absmax.read()[np.arange(block_count) // nested_block_size]
            scales = nested_values.read()[scales] * nested_scales + np.float32(nested_offset)
        # bitsandbytes has the first code of a pair in the high nibble, and jfloat in the low one.
        return build_weight((code_pairs >> 4) | (code_pairs << 4), scales.reshape(scale_spec.shape))

    return LazyLeaf(build_weight(code_spec, scale_spec), read_weight)


def _read_quant_state(name: str, tensor: LazyLeaf) -> _QuantState:
    try:
        validation.check_integer("size in bytes", tensor.array_specs[0].nbytes, 0, _MAX_STATE_BYTES)
        fields = json.loads(tensor.read().tobytes())
        shape = tuple(
            validation.check_integer("axis length", length, 0, 2**40) for length in fields["shape"]
        )
        block_size = validation.check_integer("blocksize", fields["blocksize"], 1, 2**31 - 1)
        if "nested_offset" not in fields:
            return _QuantState(shape, block_size, nested_offset=None)
        nested_size = validation.check_integer(
            "nested_blocksize", fields["nested_blocksize"], 1, 2**31 - 1
        )
        return _QuantState(shape, block_size, float(fields["nested_offset"]), nested_size)
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the quant_state of {name!r} is invalid: {error!r}") from None
