"""`Quantizer`, and the presets."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jfloat.formats import FloatFormat, Format, FormatLike, as_format
from jfloat.quantization.name_syntax import abbreviate_name, get_format_name
from jfloat.quantization.scaling import Blocks, Delayed, Scaling
from jfloat.rounding import Rounding, Stochastic, get_rounding_name
from jfloat.validation import init_fields


@dataclass(frozen=True, init=False, repr=False)
class Quantizer:
    """A format, a scaling and a rounding. It saturates finite values, and keeps NaN visible.

    Args:
        format: the format of the elements.
        scaling: `PerTensor()`, `PerChannel()`, `Blocks(...)`, `Delayed()`, or `None` for no scale.
        rounding: a mode's name or a `Stochastic`. `None` is the format's rounding to nearest.

    Example:
        >>> jf.Quantizer("e2m1", jf.Blocks(32))
        <Quantizer mxfp4>
        >>> jf.Quantizer("e5m2", jf.PerTensor(), "stochastic")
        <Quantizer e5m2:tensor:stochastic>
    """

    format: Format
    scaling: Scaling | None
    rounding: Rounding

    def __init__(
        self, format: FormatLike, scaling: Scaling | None, rounding: Rounding | None = None
    ) -> None:
        format = as_format(format)
        if not isinstance(scaling, Scaling | None):
            raise TypeError(
                f"scaling must be PerTensor(), PerChannel(), Blocks(size) or None; got {scaling!r}"
            )
        if scaling is not None:
            _check_scalable(format, scaling)
        init_fields(
            self, format=format, scaling=scaling, rounding=format.resolve_rounding(rounding)
        )

    def __repr__(self) -> str:
        return f"<Quantizer {self.short_name}>"

    @property
    def name(self) -> str:
        """The name that `as_quantizer` parses: a preset's, or FORMAT:SCALING[:ROUNDING]."""
        for name, preset in PRESETS.items():
            if preset == self:
                return name
        parts = [get_format_name(self.format), self.scaling.name if self.scaling else "unscaled"]
        if self.rounding != self.format.default_rounding:
            parts.append(get_rounding_name(self.rounding))
        return ":".join(parts)

    @property
    def short_name(self) -> str:
        """`name` for display, without any long list of amaxes or of a codebook's values."""
        return abbreviate_name(self.name)

    @property
    def is_stochastic(self) -> bool:
        """Whether it needs a key."""
        return isinstance(self.rounding, Stochastic)

    @property
    def scale_format(self) -> Format | None:
        """The format of the tiles' scales, if there are any."""
        return self.scaling.scale_format if self.scaling else None

    @property
    def scale_precision(self) -> int:
        """`ScaledArray.scale_precision`. Of a tensor scale, only a power of two is in `scales`."""
        return self.scale_format.precision if self.scale_format else int(self.scaling is not None)

    @property
    def has_2d_blocks(self) -> bool:
        """Whether a block also extends along an axis that is not contracted."""
        return isinstance(self.scaling, Blocks) and self.scaling.tile_shape[0] > 1

    @property
    def has_tensor_scale(self) -> bool:
        """Whether it stores a float32 for the tensor: a scale, or else a flag for NaN."""
        if self.scaling is None:
            return not self.format.has_nan
        return self.scaling.tensor_scale or not (self.scale_format and self.scale_format.has_nan)

    def get_result_dtype(self, input_dtype: DTypeLike) -> np.dtype:
        """Return `input_dtype` if it represents every result for such an input, or else float32."""
        dtype, scaling, format = np.dtype(input_dtype), self.scaling, self.format
        fits = format.fits_in(dtype)
        if scaling is not None and dtype.itemsize < 4:
            # A power-of-two scale only drops bits, but rounding up can overflow float16.
            stays_in_binade = scaling.rule == "floor" and -format.min <= format.max
            has_range = dtype == jnp.bfloat16 or (dtype == jnp.float16 and stays_in_binade)
            fits = fits and scaling.is_power_of_two and has_range
        return dtype if fits else np.dtype(np.float32)

    def check_stateless(self) -> None:
        """Raise if the scaling is delayed, which needs state from earlier steps."""
        if isinstance(self.scaling, Delayed):
            raise ValueError(
                f"{self.name} takes its scale from earlier steps, so it needs jfloat.transform and "
                "a jfloat.scaling_state. For a single tensor, use PerTensor() or calibrate"
            )

    def prevent_clipping_bias(self) -> Quantizer:
        """Return a quantizer whose block scales do not clip, if this one rounds stochastically."""
        if not (self.is_stochastic and isinstance(self.scaling, Blocks)):
            return self
        return replace(self, scaling=replace(self.scaling, rule=self.scaling.non_clipping_rule))


def _check_scalable(format: Format, scaling: Scaling) -> None:
    if isinstance(format, FloatFormat) and not format.has_zero:
        raise ValueError(
            f"{format.name} rounds zero and negative numbers to NaN, so it cannot be scaled: use "
            f"'{format.name}:unscaled'"
        )
    if not (format.has_narrow_range and format.max >= 1):
        raise ValueError(
            "a scaled format must have a max from 1 to 2^100, and no magnitude below 2^-100; got "
            f"{format.name}, from {format.smallest_subnormal:.3g} to {format.max:.3g}: use it "
            "without a scale, or rescale its values"
        )
    if scaling.tensor_scale and scaling.get_max_value(format) >= 2.0**100:
        raise ValueError(
            "with tensor_scale=True, the max of the format times that of scale_format must be "
            f"below 2^100; got {scaling.get_max_value(format):.3g}: omit tensor_scale"
        )


_MX_ELEMENT_FORMATS = {
    "mxfp8": "e4m3",
    "mxfp8_e5m2": "e5m2",
    "mxfp6": "e2m3",
    "mxfp6_e3m2": "e3m2",
    "mxfp4": "e2m1",
    "mxint8": "int8/64",
}
PRESETS = frozendict(
    {name: Quantizer(format, Blocks(32)) for name, format in _MX_ELEMENT_FORMATS.items()},
    nvfp4=Quantizer("e2m1", Blocks(16, "e4m3", tensor_scale=True, reciprocal=True)),
    nf4=Quantizer("nf4", Blocks(64, "fp32", reciprocal=True), "nearest_float32"),
)
