"""Transformer Engine's quantizers, as its CUDA kernels define them. It imports nothing from jfloat.

The arithmetic is NumPy's float32, and the casts are those of ml_dtypes. The sources, under
`transformer_engine/common`, are `cast/nvfp4/core_nvfp4.cuh`, `cast/mxfp8/quantize_mxfp8.cuh`,
`cast/fp8/quantize_fp8.cuh`, `recipe/delayed_scaling.cu` and `hadamard_transform/`.
"""

import ml_dtypes
import numpy as np

E2M1, E4M3, E5M2 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
ONE, FLOAT32_MAX = np.float32(1), np.finfo(np.float32).max
HADAMARD_SIGNS = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]


def get_max(dtype):
    return np.float32(ml_dtypes.finfo(dtype).max)


def cast_saturating(x, dtype):
    return np.clip(x, -get_max(dtype), get_max(dtype)).astype(dtype).astype(np.float32)


def compute_block_amaxes(x, block_shape):
    """Return the amax of the block that contains each element of the matrix `x`."""
    amaxes, (height, width) = np.empty_like(x), block_shape
    for row in range(0, x.shape[0], height):
        for column in range(0, x.shape[1], width):
            block = np.s_[row : row + height, column : column + width]
            amaxes[block] = np.abs(x[block]).max()
    return amaxes


@np.errstate(divide="ignore", over="ignore")
def quantize_nvfp4(x, block_shape):
    """Return each element of the matrix `x`, its block's scale, and the tensor scale."""
    x = np.asarray(x, np.float32)
    amax = np.abs(x).max()
    multiplier = min(np.float32(448 * 6) / amax, FLOAT32_MAX) if amax else ONE
    ratios = compute_block_amaxes(x, block_shape) * (multiplier * (ONE / np.float32(6)))
    scales, tensor_scale = cast_saturating(ratios, E4M3), ONE / multiplier
    factors = np.minimum(ONE / (scales * tensor_scale), FLOAT32_MAX)
    return cast_saturating(x * factors, E2M1), scales, tensor_scale


def fake_quantize_mxfp8(x, block_shape):
    """Return the float64 values of the matrix `x`."""
    x = np.asarray(x, np.float32)
    ratios = compute_block_amaxes(x, block_shape) * (ONE / np.float32(448))
    scales = 2.0 ** np.ceil(np.log2(np.maximum(ratios.astype(float), 2.0**-127)))
    return cast_saturating(np.float32(x / scales), E4M3) * scales


def apply_hadamard(x):
    """Transform each 16 rows of `x`, padded with zeros. The result has the dtype of `x`."""
    matrix = [
        [sign * (-1) ** (row & column).bit_count() / 4 for column in range(16)]
        for row, sign in enumerate(HADAMARD_SIGNS)
    ]
    chunks = np.pad(x.astype(float), [(0, -len(x) % 16), (0, 0)]).T.reshape(x.shape[1], -1, 16)
    return (chunks @ np.array(matrix)).reshape(x.shape[1], -1).T.astype(np.float32).astype(x.dtype)


class DelayedQuantizer:
    """Its multiplier comes from the largest amax of the previous `history_length` tensors."""

    def __init__(self, dtype, history_length):
        self.dtype, self.history, self.multiplier = dtype, [0] * history_length, ONE

    @np.errstate(over="ignore")
    def quantize(self, x):
        """Return the values of `x`, and update the multiplier."""
        x = np.asarray(x, np.float32)
        values = cast_saturating(x * self.multiplier, self.dtype) * (ONE / self.multiplier)
        # The kernels take every maximum with fmaxf, which ignores NaN.
        self.history = [*self.history[1:], np.fmax.reduce(np.abs(x), None, initial=0)]
        if 0 < (amax := max(self.history)) < np.inf:
            self.multiplier = min(get_max(self.dtype) / amax, FLOAT32_MAX)
        return values
