"""Which values a quantizer can represent, for callers that must not clip them."""

import math

from jfloat.quantization.quantizer import Quantizer
from jfloat.quantization.scaling import Blocks

# A scale maps the amax to the format's max, so a shorter negative range clips. This tolerance
# admits nearly symmetric codebooks, such as bitsandbytes' dynamic one, from -0.993 to 1.
_MIN_NEGATIVE_RANGE = 0.99


def clips_negative_values(quantizer: Quantizer) -> bool:
    """Return whether the format is unsigned, or is scaled and has a shorter negative range."""
    format = quantizer.format
    is_asymmetric = -format.min < _MIN_NEGATIVE_RANGE * format.max
    return format.min >= 0 or (quantizer.scaling is not None and is_asymmetric)


def check_signed(quantizer: Quantizer, tensor_description: str) -> None:
    """Raise if `quantizer` would clip the negative values of the tensor that is described."""
    format = quantizer.format
    if clips_negative_values(quantizer):
        kind = "an unsigned" if format.min >= 0 else "an asymmetric"
        raise ValueError(
            f"{tensor_description} can be negative, which {quantizer.name} would clip: {kind} "
            f"format, here from {format.min:.3g} to {format.max:.3g}, needs a zero point, and "
            "jfloat has none. Use a signed format, as in 'int4:block32' or 'int8:channel'"
        )


def get_amax_range(quantizer: Quantizer) -> tuple[float, float]:
    """Return the interval of amaxes that the format's values reach under all possible scales.

    A tensor scale has no upper bound.
    """
    format, scaling = quantizer.format, quantizer.scaling
    if scaling is None:
        return format.smallest_subnormal, format.max
    if scaling.tensor_scale or not isinstance(scaling, Blocks):
        return scaling.min_amax, math.inf
    smallest = format.smallest_subnormal * scaling.scale_format.smallest_subnormal
    return max(smallest, scaling.min_amax), scaling.get_max_value(format)


def check_not_calibrated(quantizer: Quantizer, tensor_description: str) -> None:
    """Raise if `quantizer` has a fixed amax, which would clip a tensor whose range changes."""
    if quantizer.scaling and quantizer.scaling.amax is not None:
        raise ValueError(
            f"the scale of {tensor_description} must follow its values; got {quantizer.name}, "
            "which clips at a calibrated amax: use the quantizer without `amax`"
        )
