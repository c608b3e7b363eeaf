"""What becomes of a value that is beyond a quantizer's range."""

import enum
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jfloat.formats import Format, Overflow, UlpFormat
from jfloat.pytrees import promote_to_float32
from jfloat.quantization.quantizer import Quantizer
from jfloat.quantization.ranges import get_amax_range
from jfloat.rounding import Rounding


class OverflowPolicy(enum.Enum):
    """What a finite input becomes if it is out of range, and no scale can adapt to it."""

    SATURATE = enum.auto()
    """The end of the range. `fake_quantize` and `quantize` use this."""
    AUTO = enum.auto()
    """As in `round`: Inf if an unscaled format has it. For a matmul's activation and weight."""
    NONFINITE = enum.auto()
    """Inf or NaN, in every format and rounding mode. For a gradient, which a loss scaler checks."""

    def resolve_overflow(self, format: Format) -> Overflow:
        """Return the rule with which the kernel of an unscaled `format` implements the policy."""
        if self is not OverflowPolicy.SATURATE and format.has_inf:
            return Overflow(math.inf, math.inf)
        if self is OverflowPolicy.NONFINITE and isinstance(format, UlpFormat):
            return Overflow(math.nan, math.nan)
        return format.saturating_overflow


def can_kernel_detect_overflow(format: Format, rounding: Rounding) -> bool:
    """Return whether the kernel alone implements `NONFINITE`. Other kernels clamp finite inputs."""
    return isinstance(format, UlpFormat) and rounding not in ("toward_zero", "up", "down")


def replace_overflow_with_inf(x: Array, quantizer: Quantizer) -> Array:
    """Replace each element that no scale of `quantizer` brings into range with Inf of its sign."""
    format, (_, high) = quantizer.format, get_amax_range(quantizer)
    if high >= float(np.finfo(np.float32).max):
        return x
    low = format.min * (high / format.max if quantizer.scaling else 1)
    x = promote_to_float32(x)
    return jnp.where((x > high) | (x < low), x * jnp.inf, x)
