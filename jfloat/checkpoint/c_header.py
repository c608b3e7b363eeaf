"""Export 8-bit weights for microcontrollers as a C header, with inline or raw-file codes."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jfloat.checkpoint.atomic_files import open_atomic
from jfloat.checkpoint.lazy_tree import (
    LazyLeaf,
    LazyTree,
    format_path,
    list_leaves,
    reserve_unique_name,
)
from jfloat.checkpoint.safetensors_io import view_bytes
from jfloat.checkpoint.third_party_layouts import to_exportable_leaf
from jfloat.formats import Format
from jfloat.quantization import QuantizedArray, decode_scales, get_tiling
from jfloat.tiling import Tiling

LAYOUTS = ("c", "raw")
_SYMBOL_SUFFIXES = ("", "_shape", "_tile", "_codes", "_scales")
_LITERALS_PER_LINE = 16
_LITERALS_PER_WRITE = 2**16
_UNESCAPED_CHARACTER = re.compile(r"[\w ./:-]", re.ASCII)

_PREAMBLE = """\
/* Quantized weights, written by jfloat. */
#ifndef {prefix}_included
#define {prefix}_included

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#ifndef JFLOAT_TENSOR_DEFINED
#define JFLOAT_TENSOR_DEFINED
typedef struct {{
    const char *name, *format;
    size_t size, rank;
    const size_t *shape;
    const size_t *tile;   /* how many elements along each axis share a scale */
    const float *scales;  /* one for each tile, row-major */
    const float *values;  /* by code */
    const uint8_t *codes; /* row-major, or NULL if they are in the raw file */
    size_t offset;        /* where they start in the raw file */
}} jfloat_tensor;

/* The value of the element at a row-major index, given its code. */
static inline float jfloat_value(const jfloat_tensor *tensor, size_t index, uint8_t code) {{
    size_t scale = 0, stride = 1, axis = tensor->rank;
    while (axis--) {{
        size_t length = tensor->shape[axis], tile = tensor->tile[axis];
        scale += index % length / tile * stride;
        stride *= (length + tile - 1) / tile;
        index /= length;
    }}
    return tensor->values[code] * tensor->scales[scale];
}}
#endif
"""


def get_header_path(raw_path: Path) -> Path:
    return raw_path.with_name(raw_path.name + ".h")


def write_tree(path: Path, tree: LazyTree, layout: str) -> None:
    named_leaves = [(format_path(leaf_path), leaf) for leaf_path, leaf in list_leaves(tree)]
    leaves = [(name, to_exportable_leaf(leaf, name, layout)) for name, leaf in named_leaves]
    for name, leaf in leaves:
        _check_leaf_fits_layout(leaf, name, layout)
    if not any(isinstance(leaf.spec, QuantizedArray) for _, leaf in leaves):
        raise ValueError(
            f"layout {layout!r} stores 8-bit weights, but the tree has no QuantizedArray: quantize "
            "the weights first"
        )
    is_raw = layout == "raw"
    with open_atomic([get_header_path(path), path] if is_raw else [path]) as files:
        raw_file = files[1] if is_raw else None
        writer = _HeaderWriter(files[0], raw_file, _to_identifier(f"jf_{path.stem}"))
        for name, leaf in leaves:
            writer.write_leaf(name, leaf)
        writer.write_footer()


def _check_leaf_fits_layout(leaf: LazyLeaf, name: str, layout: str) -> None:
    if isinstance(leaf.spec, QuantizedArray) and leaf.spec.quantizer.format.bits != 8:
        raise ValueError(
            f"layout {layout!r} stores one byte for each element; {name!r} is "
            f"{leaf.spec.quantizer.name}. Use e4m3, e5m2, int8 or another 8-bit format"
        )
    if (dtype := leaf.array_specs[0].dtype).kind == "c":
        raise ValueError(f"layout {layout!r} stores only real numbers; {name!r} is {dtype}")


class _HeaderWriter:
    def __init__(self, header_file: BinaryIO, raw_file: BinaryIO | None, prefix: str) -> None:
        self._header_file, self._raw_file, self._prefix = header_file, raw_file, prefix
        self._used_symbols = {f"{prefix}_included", f"{prefix}_tensors"}
        self._value_table_symbols: dict[Format, str] = {}
        self._weight_symbols: list[str] = []
        self._write_text(_PREAMBLE.format(prefix=prefix))

    def write_leaf(self, name: str, leaf: LazyLeaf) -> None:
        identifier = _to_identifier(f"{self._prefix}_{name}")
        symbol = reserve_unique_name(identifier, _SYMBOL_SUFFIXES, self._used_symbols)
        self._write_text("\n")
        if isinstance(leaf.spec, QuantizedArray):
            self._write_weight(name, symbol, leaf.read())
        else:
            (array,) = leaf.read_arrays()
            self._write_array("size_t", f"{symbol}_shape", array.shape or (1,))
            self._write_array(_get_c_type(array.dtype), symbol, array)

    def write_footer(self) -> None:
        entries = "".join(f"    &{symbol},\n" for symbol in self._weight_symbols)
        self._write_text(
            f"\nstatic const jfloat_tensor *const {self._prefix}_tensors[] = {{\n"
            f"{entries}    NULL\n}};\n\n#endif\n"
        )

    def _write_weight(self, name: str, symbol: str, weight: QuantizedArray) -> None:
        format, tiling = weight.quantizer.format, get_tiling(weight)
        scales = np.asarray(decode_scales(weight))
        if not np.isfinite(scales).all():
            raise ValueError(
                f"{name!r} has NaN or Inf, which its codes cannot represent: quantize finite values"
            )
        if format not in self._value_table_symbols:
            self._write_value_table(format)
        if weight.row[1:] and tiling.tile_counts[weight.axis] == 1:
            # A flattened row that lies within one tile gets its axes back.
            axis, tile = len(tiling.shape) + weight.axis, tiling.tile_shape
            tiling = Tiling(weight.shape, (*tile[:axis], *weight.row, *tile[axis + 1 :]))
        self._write_array("size_t", f"{symbol}_shape", tiling.shape)
        self._write_array("size_t", f"{symbol}_tile", tiling.tile_shape)
        self._write_array("float", f"{symbol}_scales", scales)
        if self._raw_file is None:
            self._write_array("uint8_t", f"{symbol}_codes", weight.codes)
            codes_and_offset = f"{symbol}_codes, 0"
        else:
            codes_and_offset = f"NULL, {self._raw_file.tell()}"
            self._raw_file.write(view_bytes(np.asarray(weight.codes)))
        self._write_text(
            f"static const jfloat_tensor {symbol} = {{\n"
            f"    {_quote_string(name)}, {_quote_string(format.name)}, "
            f"{weight.size}, {len(tiling.shape)},\n"
            f"    {symbol}_shape,\n    {symbol}_tile,\n    {symbol}_scales,\n"
            f"    {self._value_table_symbols[format]},\n    {codes_and_offset}\n}};\n"
        )
        self._weight_symbols.append(symbol)

    def _write_value_table(self, format: Format) -> None:
        identifier = _to_identifier(f"{self._prefix}_{format.name}_values")
        symbol = reserve_unique_name(identifier, [""], self._used_symbols)
        values = np.full(256, np.nan, np.float32)
        values[: len(format.values())] = format.values()
        self._write_array("float", symbol, values)
        self._value_table_symbols[format] = symbol

    def _write_array(self, c_type: str, symbol: str, array: ArrayLike) -> None:
        elements = np.ravel(array)
        if not elements.size:  # C has no empty arrays.
            elements = np.zeros(1, elements.dtype)
        self._write_text(f"static const {c_type} {symbol}[] = {{\n")
        for start in range(0, elements.size, _LITERALS_PER_WRITE):
            literals = list(_format_literals(c_type, elements[start : start + _LITERALS_PER_WRITE]))
            line_starts = range(0, len(literals), _LITERALS_PER_LINE)
            lines = (",".join(literals[i : i + _LITERALS_PER_LINE]) for i in line_starts)
            self._write_text("    " + ",\n    ".join(lines) + ",\n")
        self._write_text("};\n")

    def _write_text(self, text: str) -> None:
        self._header_file.write(text.encode("ascii"))


def _get_c_type(dtype: np.dtype) -> str:
    if jnp.issubdtype(dtype, jnp.floating):
        return "double" if dtype.itemsize == 8 else "float"
    return "uint8_t" if dtype.kind == "b" else f"{dtype.name}_t"


def _format_literals(c_type: str, elements: np.ndarray) -> Iterable[str]:
    if c_type in ("float", "double"):
        return (_format_float(value, c_type) for value in elements.tolist())
    if c_type == "int64_t":
        # C reads the minimum as the negation of 2^63, which overflows.
        return (f"{value}" if value > -(2**63) else "INT64_MIN" for value in elements.tolist())
    integers = elements.astype(np.uint8) if elements.dtype == bool else elements
    return map(("{}u" if c_type == "uint64_t" else "{}").format, integers.tolist())


def _format_float(value: float, c_type: str) -> str:
    if math.isnan(value):
        return "NAN"
    if math.isinf(value):
        return "-INFINITY" if value < 0 else "INFINITY"
    # Nine significant digits identify a float32.
    return f"{value:.8e}f" if c_type == "float" else repr(value)


def _to_identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).rstrip("_")


def _quote_string(text: str) -> str:
    """Return a C string literal. Octal escapes have a fixed length, and cannot form a trigraph."""
    characters = (
        chr(byte) if _UNESCAPED_CHARACTER.match(chr(byte)) else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return '"' + "".join(characters) + '"'
