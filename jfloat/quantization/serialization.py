"""The state dict of a `QuantizedArray` in `flax.serialization`."""

import functools
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
lazy from flax import serialization

from jfloat.formats import Format
from jfloat.quantization.name_syntax import get_format_name, parse_format_name
from jfloat.quantization.quantizer import Quantizer

_ARRAY_FIELDS = ("codes", "scales", "tensor_scale")


@functools.cache
def register_with_flax(packed_class: type) -> None:
    """Register `QuantizedArray`, once. This is the first use of Flax, which is slow to import."""
    serialization.register_serialization_state(
        packed_class, _create_state_dict, _restore_state_dict, override=True
    )


def _create_state_dict(packed: Any) -> dict[str, object]:
    arrays = {name: serialization.to_state_dict(getattr(packed, name)) for name in _ARRAY_FIELDS}
    return {**arrays, **_describe_static_fields(packed)}


def _restore_state_dict(target: Any, state: object) -> object:
    """Return `target` with the arrays of `state`, if they mean the same values in both."""
    location = f"cannot restore the packed array at {serialization.current_path()!r}"
    static_fields = _describe_static_fields(target)
    if not isinstance(state, dict) or state.keys() != {*_ARRAY_FIELDS, *static_fields}:
        raise ValueError(
            f"{location}: the state must be that of a packed array; got {type(state).__name__}. "
            "Restore into a target like the one that was saved, and then quantize it"
        )

    def check_field(name: str, saved: str, expected: str) -> None:
        if saved != expected:
            raise ValueError(
                f"{location}: its {name} is {saved} in the state and {expected} in the target. "
                "Create the target with the quantizer, shape, dtype and axis that were saved"
            )

    for name, expected in static_fields.items():
        check_field(name, str(state[name]), expected)
    arrays = {}
    for name in _ARRAY_FIELDS:
        template = getattr(target, name)
        arrays[name] = serialization.from_state_dict(template, state[name], name)
        check_field(f"field {name}", _describe_array(arrays[name]), _describe_array(template))
    return replace(target, **arrays)


def _describe_array(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}" if hasattr(array, "dtype") else repr(array)


def _describe_static_fields(packed: Any) -> dict[str, str]:
    return {
        "quantizer": packed.quantizer.name,
        "quantizer_checksum": _compute_checksum(packed.quantizer),
        "shape": str(packed.shape),
        "axis": str(packed.axis),
        "dtype": str(packed.dtype),
    }


@functools.lru_cache
def _compute_checksum(quantizer: Quantizer) -> str:
    """Hash the values of any user-defined `Format` subclass, which its name does not determine."""
    formats = quantizer.format, quantizer.scale_format
    tables = [_list_values(format) for format in formats if format and _is_user_defined(format)]
    return f"{zlib.crc32(repr(tables).encode()):08x}"


def _is_user_defined(format: Format) -> bool:
    try:
        return parse_format_name(get_format_name(format)) != format
    except ValueError:
        return True


def _list_values(format: Format) -> list[float]:
    if format.bits > 16:
        return [float(format.min), float(format.max), float(format.smallest_subnormal)]
    return np.asarray(format.values(), np.float32).tolist()
