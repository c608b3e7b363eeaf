"""Read and write safetensors files one tensor at a time, and find the shards of a checkpoint.

The safetensors library validates each header. The data is read and written here, because the
library's NumPy API lacks the 8-bit and 4-bit floats and writes only tensors that are all in memory.
"""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from jfloat.checkpoint.atomic_files import open_atomic
from jfloat.checkpoint.lazy_tree import ArraySpec

METADATA_KEY = "__metadata__"
_INDEX_SUFFIX = ".safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # The library's limit.
_HEADER_LENGTH_BYTES = 8
# The library writes tensors in this order, which aligns each to the size of its dtype.
_NUMPY_DTYPE_NAMES = {
    **{"U64": "uint64", "I64": "int64", "F64": "float64", "C64": "complex64"},
    **{"F32": "float32", "U32": "uint32", "I32": "int32"},
    **{"BF16": "bfloat16", "F16": "float16", "U16": "uint16", "I16": "int16"},
    **{"F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"F8_E8M0": "float8_e8m0fnu", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"},
    **{"I8": "int8", "U8": "uint8", "BOOL": "bool"},
}


def get_dtype(name: str) -> np.dtype:
    """Return the ml_dtypes or NumPy dtype called `name`."""
    return np.dtype(getattr(ml_dtypes, name, None) or name)


_DTYPE_BY_HEADER_NAME = {key: get_dtype(name) for key, name in _NUMPY_DTYPE_NAMES.items()}
HEADER_NAME_BY_DTYPE = {dtype: key for key, dtype in _DTYPE_BY_HEADER_NAME.items()}
UINT8, FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


# The order of the bits of F6 is unspecified, and F4 is read only in rows of whole bytes.
_SUB_BYTE_DTYPE_NAMES = {
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
}


@dataclass(frozen=True)
class UnsupportedSpec(ArraySpec):
    """A valid tensor that can be listed but not read."""

    element_bits: int

    @property
    def nbytes(self) -> int:
        return self.size * self.element_bits // 8


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in an open file."""

    spec: ArraySpec
    file: BufferedReader
    offset: int
    is_fp4: bool = False
    """Whether each byte holds two E2M1 codes. If so, `spec` describes the bytes."""

    def read(self, spec: ArraySpec | None = None) -> np.ndarray:
        """Read the array. If `spec` is given, reinterpret the bytes as that dtype and shape."""
        if isinstance(self.spec, UnsupportedSpec):
            raise ValueError(
                f"cannot read a tensor in {self.file.name}: {self.spec} is not supported"
            )
        spec = spec or self.spec
        buffer = np.empty(self.spec.nbytes, np.uint8)
        self.file.seek(self.offset)
        if self.file.readinto(buffer.data) != buffer.size:
            raise ValueError(f"{self.file.name} was truncated while it was being read")
        return buffer.view(spec.dtype).reshape(spec.shape)


class TensorIndex(NamedTuple):
    """The contents of the headers of one file, or of all the shards of a checkpoint."""

    tensors: dict[str, StoredTensor]
    """Sorted by name."""
    metadata: dict[str, str]
    files: list[Path]


class TensorGroup(NamedTuple):
    """Tensors that are produced together, such as the codes and scales of one weight."""

    specs: dict[str, ArraySpec]
    read_arrays: Callable[[], Iterable[np.ndarray]]
    """Returns an array with the bytes of each tensor, in the order of `specs`."""


def open_tensors(path: Path, stack: contextlib.ExitStack) -> TensorIndex:
    """Open a safetensors file, a shard index or a model directory until `stack` is closed."""
    path = _find_model_file(path) if path.is_dir() else path
    if path.name.endswith(_INDEX_SUFFIX):
        return _open_shards(path, stack)
    if path.exists() and not path.is_file():
        raise ValueError(
            f"{path} must be a regular file; got a pipe or a device. Copy its contents to a file"
        )
    return _open_file(path, stack)


def _find_model_file(directory: Path) -> Path:
    patterns = "model.safetensors", f"model{_INDEX_SUFFIX}", f"*{_INDEX_SUFFIX}", "*.safetensors"
    for pattern in patterns:
        matches = sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))
        if len(matches) == 1 and not matches[0].match("*-of-[0-9]*.safetensors"):
            return matches[0]
        if matches:
            raise ValueError(
                f"{directory} has {', '.join(path.name for path in matches[:3])} but no "
                f"model{_INDEX_SUFFIX} that lists the model's shards: add the index, or pass the "
                "path of one file"
            )
    raise FileNotFoundError(f"{directory} has no .safetensors file")


def _open_shards(index_path: Path, stack: contextlib.ExitStack) -> TensorIndex:
    weight_map = _read_weight_map(index_path)
    merged = TensorIndex({}, {}, [index_path])
    for shard_name in sorted(set(weight_map.values())):
        shard_path = index_path.parent / shard_name
        if not shard_path.is_file():
            raise FileNotFoundError(
                f"{index_path} lists the shard {shard_name!r}, which is missing"
            )
        shard = _open_file(shard_path, stack)
        if duplicates := shard.tensors.keys() & merged.tensors.keys():
            raise ValueError(
                f"{index_path.parent} is inconsistent: tensor {min(duplicates)!r} is in two shards"
            )
        merged.tensors.update(shard.tensors)
        merged.metadata.update(shard.metadata)
        merged.files.append(shard_path)
    if missing := weight_map.keys() - merged.tensors.keys():
        name = min(missing)
        raise ValueError(
            f"{index_path} is inconsistent: tensor {name!r} is not in {weight_map[name]!r}"
        )
    return merged._replace(tensors=dict(sorted(merged.tensors.items())))


def _read_weight_map(index_path: Path) -> dict[str, str]:
    """Return the file name of each tensor's shard."""
    try:
        weight_map = json.loads(index_path.read_bytes())["weight_map"]
        invalid_names = [shard for shard in weight_map.values() if Path(shard).name != shard]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{index_path} must be JSON with a weight_map of file names: {error}"
        ) from None
    if invalid_names:
        raise ValueError(
            f"each shard must be in the same directory as {index_path}; got {invalid_names[0]!r}"
        )
    return weight_map


def _open_file(path: Path, stack: contextlib.ExitStack) -> TensorIndex:
    file = stack.enter_context(path.open("rb"))
    try:
        with safetensors.safe_open(file.name, "numpy") as header:
            slices = {name: header.get_slice(name) for name in header.offset_keys()}
            entries = [(name, view.get_dtype(), view.get_shape()) for name, view in slices.items()]
            metadata = header.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} {_describe_invalid_file(file)} ({error})") from None
    status = os.fstat(file.fileno())
    if not os.path.samestat(status, path.stat()):
        raise ValueError(f"{path} was replaced while it was being opened: load it again")
    # The library has checked that the tensors are contiguous and end at the end of the file.
    tensors, offset = {}, status.st_size
    for name, dtype_name, shape in reversed(entries):
        is_fp4 = dtype_name == "F4" and bool(shape) and shape[-1] % 2 == 0
        if is_fp4:
            spec = ArraySpec(UINT8, (*shape[:-1], shape[-1] // 2))
        elif dtype_name in _SUB_BYTE_DTYPE_NAMES:
            dtype = get_dtype(_SUB_BYTE_DTYPE_NAMES[dtype_name])
            spec = UnsupportedSpec(dtype, tuple(shape), ml_dtypes.finfo(dtype).bits)
        elif dtype_name in _DTYPE_BY_HEADER_NAME:
            spec = ArraySpec(_DTYPE_BY_HEADER_NAME[dtype_name], tuple(shape))
            if math.prod(n or 1 for n in shape) >= 2**59:  # NumPy's limit, even if it is empty.
                spec = UnsupportedSpec(spec.dtype, spec.shape, 8 * spec.dtype.itemsize)
        else:
            raise ValueError(
                f"cannot read tensor {name!r} in {path}: {dtype_name} {shape} is not supported"
            )
        offset -= spec.nbytes
        tensors[name] = StoredTensor(spec, file, offset, is_fp4)
    return TensorIndex(dict(sorted(tensors.items())), metadata, [path])


def _describe_invalid_file(file: BinaryIO) -> str:
    prefix = file.read(64)
    if prefix.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer and not the file itself: run git lfs pull"
    if len(prefix) > _HEADER_LENGTH_BYTES and prefix[_HEADER_LENGTH_BYTES] != ord("{"):
        return "is not a safetensors file"
    return "is truncated, or its header is inconsistent with its contents"


def write_tensors(path: Path, groups: Sequence[TensorGroup], metadata: Mapping[str, str]) -> None:
    """Write the same bytes as the safetensors library, with one group in memory at a time."""
    specs: dict[str, ArraySpec] = {}
    for group in groups:
        for name, spec in group.specs.items():
            if name in specs or name == METADATA_KEY:
                raise ValueError(f"duplicate tensor name {name!r} in {path}: rename one tensor")
            specs[name] = spec

    dtype_order = list(HEADER_NAME_BY_DTYPE)
    header: dict[str, object] = {METADATA_KEY: dict(metadata)}
    offsets, end = {}, 0
    for name in sorted(specs, key=lambda name: (dtype_order.index(specs[name].dtype), name)):
        offsets[name], end = end, end + specs[name].nbytes
        header[name] = {
            "dtype": HEADER_NAME_BY_DTYPE[specs[name].dtype],
            "shape": specs[name].shape,
            "data_offsets": (offsets[name], end),
        }
    header_json = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    header_json += b" " * (-len(header_json) % 8)
    if len(header_json) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"the header of {path} must have at most {_MAX_HEADER_BYTES} bytes; got "
            f"{len(header_json)}. Split the tree, and store large values as arrays"
        )

    with open_atomic([path]) as (file,):
        file.write(len(header_json).to_bytes(_HEADER_LENGTH_BYTES, "little") + header_json)
        data_start = file.tell()
        for group in groups:
            for (name, spec), array in zip(group.specs.items(), group.read_arrays(), strict=True):
                assert array.nbytes == spec.nbytes, f"{name} does not match its spec {spec}"
                file.seek(data_start + offsets[name])
                file.write(view_bytes(array))


def view_bytes(array: np.ndarray) -> memoryview:
    """Return the row-major, little-endian bytes of `array`, without a copy if it has that order."""
    contiguous = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return contiguous.reshape(-1).view(np.uint8).data
