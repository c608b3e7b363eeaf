"""Read and write safetensors files from the format's specification, without using jfloat."""

import json

import numpy as np

_HEADER_NAMES = {
    **{"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "uint8": "U8", "int8": "I8"},
    **{"int16": "I16", "int32": "I32", "uint32": "U32", "int64": "I64"},
}


def read_raw(path):
    """Return each tensor's (dtype, shape, bytes) by name, and the metadata."""
    data = path.read_bytes()
    data_start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:data_start])
    metadata = header.pop("__metadata__", {})
    return {
        name: (entry["dtype"], entry["shape"], data[data_start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }, metadata


def write_raw(path, tensors, metadata=None):
    header, body = {"__metadata__": metadata} if metadata else {}, b""
    for name, (dtype, shape, data) in tensors.items():
        data = data if isinstance(data, bytes) else np.asarray(data).tobytes()
        offsets = [len(body), len(body) + len(data)]
        header[name], body = {"dtype": dtype, "shape": shape, "data_offsets": offsets}, body + data
    header_json = json.dumps(header).encode()
    path.write_bytes(len(header_json).to_bytes(8, "little") + header_json + body)
    return path


def write_arrays(path, arrays):
    """Write NumPy arrays. A (dtype, shape, bytes) tuple stands for a type that NumPy lacks."""
    return write_raw(
        path,
        {
            name: x if isinstance(x, tuple) else (_HEADER_NAMES[x.dtype.name], x.shape, x)
            for name, x in arrays.items()
        },
    )
