"""The tensors of one layer in other libraries' layouts, built from their definitions."""

import ml_dtypes
import numpy as np

_RNG = np.random.default_rng(0)
E4M3, E8M0, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16
FP8 = (50 * _RNG.normal(size=(8, 64))).astype(E4M3)
_STACK = (50 * _RNG.normal(size=(2, 8, 64))).astype(E4M3)
_INT8 = _RNG.integers(-128, 128, (8, 64), np.int8)
_PAIRS = _RNG.integers(0, 256, (2, 8, 32), np.uint8)
_FP4 = np.stack([_PAIRS & 15, _PAIRS >> 4], -1).reshape(2, 8, 64).view(ml_dtypes.float4_e2m1fn)
_EXPONENTS = _RNG.integers(120, 130, (8, 2), np.uint8)
_MX_SCALES = np.repeat(2.0 ** (_EXPONENTS - 127.0), 32, -1)


def make_scales(*shape, dtype=np.float32):
    return np.asarray(_RNG.uniform(0.1, 2, shape)).astype(dtype)


def _multiply(elements, scales):
    return elements.astype(np.float32) * np.asarray(scales).astype(np.float32)


def _make_example(codes, scale_name, scales, expand=lambda scales: scales):
    return {"weight": codes, scale_name: scales}, _multiply(codes, expand(scales))


_NVFP4_SCALES, _EXPERT_SCALES = make_scales(2, 8, 4, dtype=E4M3), make_scales(2, 1, 1)
_NVFP4 = _multiply(_FP4, np.repeat(_multiply(_NVFP4_SCALES, _EXPERT_SCALES), 16, -1))
_MXFP4 = _multiply(_FP4[0], _MX_SCALES)
_NVFP4_TENSORS = {
    "weight": _PAIRS[0],
    "weight_scale": _NVFP4_SCALES[0],
    "weight_scale_2": _EXPERT_SCALES[0, 0, 0],
}

SCALED_LAYOUTS = {
    "fp8 scalar": _make_example(FP8, "weight_scale", make_scales()),
    "fp8 [1]": _make_example(FP8, "weight_scale", make_scales(1, dtype=BF16)),
    "e5m2": _make_example(FP8.astype(ml_dtypes.float8_e5m2), "scale_weight", make_scales()),
    "fp8 column": _make_example(FP8, "weight_scale", make_scales(8, 1, dtype=BF16)),
    "fp8 row": _make_example(FP8, "weight_scale", make_scales(1, 64)),
    "fp8 vector": _make_example(FP8[:, :8], "weight_scale", make_scales(8), lambda s: s[:, None]),
    "fp8 tiles": _make_example(
        FP8,
        "weight_scale",
        make_scales(2, 4, dtype=np.float16),
        lambda s: s.repeat(4, 0).repeat(16, 1),
    ),
    "fp8 tiles with reduced axes": _make_example(
        FP8,
        "weight_scale",
        make_scales(2, 1, 2, 1),
        lambda s: s[:, 0, :, 0].repeat(4, 0).repeat(32, 1),
    ),
    "fp8 experts": _make_example(
        _STACK, "weight_scale", make_scales(2), lambda s: s[:, None, None]
    ),
    "fp8 expert columns": _make_example(
        _STACK, "weight_scale", make_scales(2, 64), lambda s: s[:, None]
    ),
    "devstral": _make_example(FP8, "weight_scale_inv", make_scales(dtype=BF16)),
    "deepseek-v4": _make_example(FP8, "scale", make_scales(1, 1, dtype=E8M0)),
    "e8m0 scalar": _make_example(FP8, "scale", make_scales(dtype=E8M0)),
    "mxfp8": _make_example(FP8, "weight_scale_inv", _EXPONENTS, lambda _: _MX_SCALES),
    "int8": _make_example(_INT8, "weight_scale", make_scales(8, 1, dtype=np.float16)),
    "int8 with zero points of 0": (
        {"weight": _INT8, "weight_scale": np.float32(2), "weight_zero_point": np.int8([0])},
        _multiply(_INT8, 2),
    ),
    "mxfp4": ({"weight": _PAIRS[0], "weight_scale": _EXPONENTS}, _MXFP4),
    "deepseek-v4 expert": (
        {"weight": _PAIRS[0].view(np.int8), "scale": _EXPONENTS.view(E8M0)},
        _MXFP4,
    ),
    "f4": ({"weight": ("F4", [8, 64], _PAIRS[0]), "scale": _EXPONENTS.view(E8M0)}, _MXFP4),
    "nvfp4": (_NVFP4_TENSORS, _NVFP4[0]),
    "llama-4 experts": (
        {
            "down_proj": _PAIRS.mT,
            "down_proj_weight_scale": _NVFP4_SCALES.mT,
            "down_proj_weight_scale_2": _EXPERT_SCALES,
        },
        _NVFP4.mT,
    ),
    "llama-4 experts with short names": (
        {
            "down_proj": _PAIRS.mT,
            "down_proj_scale": _NVFP4_SCALES.mT,
            "down_proj_scale_2": _EXPERT_SCALES.ravel(),
        },
        _NVFP4.mT,
    ),
}
"""The tensors of each layer, and the values of its weight."""

_WORDS, _GROUP_SCALES = _RNG.integers(0, 2**31, (8, 8), np.int32), make_scales(8, 2)
UNKNOWN_LAYOUTS = {
    "hqq": {"W_q": _PAIRS[0], "scale": make_scales(16, 1), "zero": make_scales(16, 1)},
    "gptq": {
        "qweight": _WORDS,
        "qzeros": _WORDS[:2, :1],
        "scales": _GROUP_SCALES.T,
        "g_idx": _WORDS[0],
    },
    "compressed-tensors int4": {
        "weight_packed": _WORDS,
        "weight_scale": _GROUP_SCALES,
        "weight_shape": np.int64([8, 64]),
    },
    "compressed-tensors nvfp4": {
        "weight_packed": _PAIRS[0],
        "weight_scale": _NVFP4_SCALES[0],
        "weight_global_scale": make_scales(1),
    },
    "asymmetric int8": {
        "weight": _INT8,
        "weight_scale": _GROUP_SCALES,
        "weight_zero_point": _INT8[:, :2],
    },
    "mlx": {"weight": _WORDS.view(np.uint32), "scales": _GROUP_SCALES, "biases": _GROUP_SCALES},
    "bitsandbytes int8": {"weight": _INT8, "SCB": make_scales(8)},
    "bitsandbytes fp4 in floats": {
        "weight": make_scales(128, 1, dtype=BF16),
        "weight.absmax": make_scales(8),
        "weight.quant_state.bitsandbytes__fp4": _PAIRS[0, 0],
    },
    "quanto": {"weight._data._data": _PAIRS[0], "weight._scale": _GROUP_SCALES},
    "aqlm": {
        "codes": _INT8.astype(np.int16)[..., None],
        "scales": make_scales(8, 1, 1, 1),
        "codebooks": make_scales(1, 256, 1, 8),
    },
    "svdquant": _NVFP4_TENSORS
    | {"svdquant_lora_a": make_scales(4, 64), "svdquant_lora_b": make_scales(8, 4)},
    "fp8 with invented names": {"weight": FP8, "divisor": _GROUP_SCALES},
    "fp8 with scale in submodule": {"weight": FP8, "quantizer.scale": _GROUP_SCALES},
    "fp8 with offsets": {
        "weight": FP8,
        "weight_scale": _GROUP_SCALES,
        "weight_bias": _GROUP_SCALES,
    },
    "int64 zero points": {
        "weight": _INT8,
        "weight_scale": _GROUP_SCALES,
        "zero_point": np.full((8, 2), 3, np.int64),
    },
    "int64 group indices": {
        "weight": _INT8,
        "weight_scale": _GROUP_SCALES,
        "g_idx": np.arange(64, dtype=np.int64) % 2,
    },
    "zero points in submodule": {
        "weight": FP8,
        "weight_scale": make_scales(),
        "quant.zero": _GROUP_SCALES,
    },
    "zero points beside short name": {"w": _INT8, "w_scale": _GROUP_SCALES, "zero": _GROUP_SCALES},
    "int32 bias": {
        "weight": _INT8,
        "weight_scale": make_scales(),
        "bias": _WORDS[0],
        "bias_scale": make_scales(8),
    },
    "invented names": {"payload": _PAIRS[0], "step": _GROUP_SCALES, "offset": _GROUP_SCALES},
}
"""Layers whose values jfloat does not compute. The first tensor of each is its codes."""
