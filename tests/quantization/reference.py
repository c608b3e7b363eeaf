"""The oracle's results by quantizer name, and random inputs. It imports nothing from jfloat."""

import numpy as np

from tests import oracle
from tests.oracle import NF4_VALUES, TABLES


def fake_quantize(x, name, axis=-1):
    """Return the values that the quantizer `name` gives a finite vector or matrix, as float32."""
    x = np.asarray(x, np.float32)
    axis %= x.ndim
    match name:
        case "af8" | "e2m1:unscaled":
            return oracle.round_array(TABLES[name.partition(":")[0]], x, overflow="quantizer")
        case "e4m3" | "e5m2" | "e2m1":
            return np.multiply(*oracle.quantize_per_tensor(TABLES[name], x))
        case "int4:channel" | "int8:channel":
            return fake_quantize_integers(x, int(name[3]), np.abs(x).max(axis, keepdims=True))
        case "mxfp4" | "mxfp6":
            return np.float32(
                oracle.fake_quantize_mx(TABLES["e2m1" if name == "mxfp4" else "e2m3"], x, axis)
            )
        case "e2m1:block4x4":
            return oracle.fake_quantize_tiles(TABLES["e2m1"], x, {0: 4, 1: 4})
        case "nvfp4":
            return oracle.fake_quantize_tiles(
                TABLES["e2m1"], x, {axis: 16}, TABLES["e4m3"], tensor_scale=True, reciprocal=True
            )
        case "nf4":
            blocks = np.split(np.moveaxis(x, axis, -1), range(64, x.shape[axis], 64), -1)
            quantized = [oracle.quantize_nf4(NF4_VALUES, block) for block in blocks]
            values = np.concatenate([NF4_VALUES[codes] * amax for codes, amax in quantized], -1)
            return np.moveaxis(values, -1, axis)
    raise ValueError(f"no reference for the quantizer {name!r}")


def fake_quantize_integers(x, bits, amax):
    """Return the values of signed integers of `bits` bits, under the scale amax / max."""
    max_value = 2 ** (bits - 1) - 1
    scale = np.float32(amax) / np.float32(max_value)
    # Adding zero turns -0, which integers lack, into +0.
    return np.clip(np.rint(x / scale), -max_value - 1, max_value) * scale + 0


def sample_normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sample_heavy_tailed(shape):
    rng = np.random.default_rng(0)
    return (rng.normal(size=shape) * np.exp(rng.normal(0, 2, shape))).astype(np.float32)
