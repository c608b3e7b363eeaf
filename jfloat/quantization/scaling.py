"""Scalings, as data: which elements share a scale, its format, and the rule that sets it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jax.typing import ArrayLike

from jfloat.formats import E8M0, FP32, Format, FormatLike, as_format
from jfloat.quantization.name_syntax import format_numbers, get_format_name
from jfloat.tiling import Shape, Tiling
from jfloat.validation import check_boolean, check_choice, check_integer, init_fields

POWER_OF_TWO_RULES = ("floor", "ceil", "even")
TRANSFORMER_ENGINE_RULE = "te"
SCALE_RULES = (*POWER_OF_TWO_RULES, "rceil", "nearest", TRANSFORMER_ENGINE_RULE)

type HashableAmax = float | tuple[HashableAmax, ...]


class Scaling(ABC):
    """A scale for each tile, a float32 scale for the whole tensor, or both."""

    scale_format: Format | None = None
    """The format of the tiles' scales, or `None` if there is only a tensor scale."""
    rule: str = "nearest"
    tensor_scale: bool = False
    reciprocal: bool = False
    amax: HashableAmax | None = None
    """A calibrated amax, which replaces that of the tensor or of each channel."""
    min_amax: float = 0.0

    @property
    @abstractmethod
    def name(self) -> str:
        """The scaling's part of a quantizer's name."""

    @abstractmethod
    def get_tiling(self, shape: Shape, axis: int) -> Tiling:
        """Return the tiles of an array of `shape` whose contracting axis is `axis`."""

    @property
    def is_power_of_two(self) -> bool:
        """Whether the scales are in E8M0."""
        return self.scale_format == E8M0

    @property
    def input_rounding(self) -> str:
        """The mode in which an input wider than float32 is converted to it."""
        # Rounding to odd preserves the exponent and the inexactness, so nothing is rounded twice.
        return "odd" if self.is_power_of_two else "nearest_even"

    def get_max_value(self, format: Format) -> float:
        """Return the largest value that elements of `format` reach under a tensor scale of 1."""
        return format.max * (self.scale_format.max if self.scale_format else 1)

    def replace_amax(self, amax: ArrayLike | None) -> Self:
        """Return this scaling with another calibrated amax, or with none."""
        return replace(self, amax=amax)  # type: ignore[type-var]

    def adapt_to_gradients(self) -> Scaling:
        """Return this scaling with every scale taken from the data, and too large to clip it."""
        return self.replace_amax(None)

    def _format_name(self, *parts: str) -> str:
        amaxes = {"amax": self.amax, "min_amax": self.min_amax or None}
        options = [f"{name}={format_numbers(x)}" for name, x in amaxes.items() if x is not None]
        return ",".join([*parts, *options])


def _check_amax(parameter: str, amax: object, is_scalar: bool = True) -> HashableAmax | None:
    """Round `amax` to float32, and return it as a Python float or as nested tuples of them."""
    if amax is None:
        return None
    with np.errstate(over="ignore"):
        array = np.asarray(amax, np.float32)
    if is_scalar and array.ndim:
        raise ValueError(f"{parameter} must be one number; got shape {array.shape}")
    if (invalid := array[~(np.isfinite(array) & (array >= 0))]).size:
        raise ValueError(f"{parameter} must be a finite, non-negative float32; got {invalid[0]}")
    return _to_nested_tuples(np.abs(array).tolist())


def _to_nested_tuples(value: float | list) -> HashableAmax:
    return tuple(map(_to_nested_tuples, value)) if isinstance(value, list) else value


@dataclass(frozen=True, init=False)
class PerTensor(Scaling):
    """One float32 scale for the whole tensor: its amax divided by the format's max.

    Args:
        amax: a number to use instead of the tensor's own amax, as `calibrate` finds.

    Example:
        >>> jf.fake_quantize([14.0, 2.9], jf.Quantizer("int4", jf.PerTensor())).tolist()
        [14.0, 2.0]
    """

    amax: HashableAmax | None

    tensor_scale = True

    def __init__(self, amax: ArrayLike | None = None) -> None:
        init_fields(self, amax=_check_amax("amax", amax))

    @property
    def name(self) -> str:
        return self._format_name("tensor")

    def get_tiling(self, shape: Shape, axis: int) -> Tiling:
        return Tiling.from_single_tile(shape)


@dataclass(frozen=True)
class Delayed(Scaling):
    """One float32 scale for the whole tensor, from the largest amax of earlier steps.

    It works in recipes under `transform`, which keep those amaxes in a `scaling_state`. As in
    Transformer Engine, inputs are multiplied by max / amax, and the scale is its reciprocal.

    Args:
        history: the number of steps whose amaxes are kept.

    Example:
        >>> jf.Quantizer("e4m3", jf.Delayed(history=16))
        <Quantizer e4m3:delayed16>
    """

    history: int = 1024

    rule = TRANSFORMER_ENGINE_RULE
    tensor_scale = True

    def __post_init__(self) -> None:
        init_fields(self, history=check_integer("history", self.history, 1, 2**20))

    @property
    def name(self) -> str:
        return f"delayed{self.history}"

    def get_tiling(self, shape: Shape, axis: int) -> Tiling:
        return Tiling.from_single_tile(shape)

    def adapt_to_gradients(self) -> Scaling:
        return self


@dataclass(frozen=True, init=False, repr=False)
class PerChannel(Scaling):
    """A float32 scale for each vector along the contracting axis: its amax over the format's max.

    Args:
        amax: an array to use instead of the channels' own amaxes, as `calibrate` finds. It
            broadcasts over the tensor, with length 1 along the contracting axis.

    Example:
        >>> x = np.array([[14.0, 2.9], [0.875, 0.3]])
        >>> jf.fake_quantize(x, jf.Quantizer("int4", jf.PerChannel())).tolist()
        [[14.0, 2.0], [0.875, 0.25]]
    """

    amax: HashableAmax | None

    scale_format = FP32

    def __init__(self, amax: ArrayLike | None = None) -> None:
        init_fields(self, amax=_check_amax("amax", amax, is_scalar=False))

    def __repr__(self) -> str:
        amax = None if self.amax is None else f"<array of shape {np.shape(self.amax)}>"
        return f"PerChannel(amax={amax})"

    @property
    def name(self) -> str:
        return self._format_name("channel")

    def get_tiling(self, shape: Shape, axis: int) -> Tiling:
        return Tiling.from_lengths(shape, {axis: shape[axis]})


@dataclass(frozen=True, init=False)
class Blocks(Scaling):
    """A scale for each `size` elements along the contracting axis, or for each 2-D tile.

    A block never spans two rows, and the last block of a row may be partial.

    Args:
        size: a length, or a pair of lengths: along the last of the other axes, and along the
            contracting axis.
        scale_format: the format to which each scale is rounded and clamped.
        rule: by default "floor" for E8M0 scales, as in OCP MX, and "nearest" for others. With emax
            the exponent of the elements' max: "floor" is 2^(floor(log2 amax) - emax), which can
            clip. "ceil" is 2^(ceil(log2 amax) - emax). "even" is "floor" after rounding amax to the
            elements' precision. "rceil" rounds amax / max up, and "nearest" rounds it to nearest.
            "te" is "nearest" in Transformer Engine's order of operations, with scales that may be
            subnormal or zero. It needs `tensor_scale`.
        tensor_scale: whether a float32 scale for the tensor brings the blocks' scales into the
            range of `scale_format`, as in NVFP4.
        reciprocal: whether elements are multiplied by the scale's float32 reciprocal, as in torchao
            and bitsandbytes, instead of divided by the scale. The two differ on rare ties.
        amax: a number to use instead of the tensor's own amax, as `calibrate` finds. It needs
            `tensor_scale`.
        min_amax: a lower bound on each block's amax, as DeepSeek-V3 has for activations.

    Example:
        >>> quantizer = jf.Quantizer("e2m1", jf.Blocks(2))
        >>> jf.fake_quantize([96.0, 20.0, 0.75, 0.3], quantizer).tolist()
        [96.0, 16.0, 0.75, 0.25]
    """

    size: int | tuple[int, int]
    scale_format: Format
    rule: str
    tensor_scale: bool
    reciprocal: bool
    amax: HashableAmax | None
    min_amax: float

    def __init__(
        self,
        size: int | tuple[int, int],
        scale_format: FormatLike = "e8m0",
        rule: str | None = None,
        *,
        tensor_scale: bool = False,
        reciprocal: bool = False,
        amax: ArrayLike | None = None,
        min_amax: float = 0.0,
    ) -> None:
        scale_format = as_format(scale_format)
        rule = _get_default_rule(scale_format) if rule is None else rule
        init_fields(
            self,
            size=_check_block_size(size),
            scale_format=scale_format,
            rule=check_choice("scale rule", rule, SCALE_RULES),
            tensor_scale=check_boolean("tensor_scale", tensor_scale),
            reciprocal=check_boolean("reciprocal", reciprocal),
            amax=_check_amax("amax", amax),
            min_amax=_check_amax("min_amax", min_amax) or 0.0,
        )
        if scale_format.max < 1:
            raise ValueError(
                f"scale_format must have a max of at least 1; got {scale_format.name}, with "
                f"{scale_format.max:.3g}: decrease its bias"
            )
        if tensor_scale and not scale_format.has_narrow_range:
            raise ValueError(
                "tensor_scale=True needs a scale_format whose range is within 2^±100; got "
                f"{scale_format.name}: omit tensor_scale"
            )
        if self.rule == TRANSFORMER_ENGINE_RULE and (
            reciprocal or not (tensor_scale and scale_format.has_zero)
        ):
            raise ValueError(
                "rule='te' has its own reciprocal and two levels of scale, so it needs "
                "tensor_scale=True, reciprocal=False and a scale_format with a zero; got "
                f"{tensor_scale=}, {reciprocal=} and {scale_format.name}"
            )
        if amax is not None and not tensor_scale:
            raise ValueError(
                "blocks take their scales from their own elements, so a calibrated amax needs "
                "tensor_scale=True: use 'nvfp4', PerTensor() or PerChannel()"
            )

    @property
    def name(self) -> str:
        size = self.size if isinstance(self.size, int) else "{}x{}".format(*self.size)
        options = {
            get_format_name(self.scale_format): self.scale_format not in (E8M0, FP32),
            self.rule: self.rule != _get_default_rule(self.scale_format),
            "tensor": self.tensor_scale,
            "reciprocal": self.reciprocal,
        }
        kind = "mx" if self.is_power_of_two else "block"
        return self._format_name(
            f"{kind}{size}", *(name for name, is_set in options.items() if is_set)
        )

    @property
    def tile_shape(self) -> tuple[int, int]:
        """`size` as a pair, whose second entry is the length along the contracting axis."""
        return (1, self.size) if isinstance(self.size, int) else self.size

    @property
    def non_clipping_rule(self) -> str:
        """A rule under which no element exceeds the format's max by more than a float32 ulp."""
        return "nearest" if (self.scale_format, self.rule) == (FP32, "nearest") else "rceil"

    def get_tiling(self, shape: Shape, axis: int) -> Tiling:
        free_length, contracting_length = self.tile_shape
        free_axis = len(shape) - (2 if axis == len(shape) - 1 else 1)
        return Tiling.from_lengths(shape, {free_axis: free_length, axis: contracting_length})

    def adapt_to_gradients(self) -> Scaling:
        return replace(self, amax=None, min_amax=0, rule=self.non_clipping_rule)


def _get_default_rule(scale_format: Format) -> str:
    return "floor" if scale_format == E8M0 else "nearest"


def _check_block_size(size: int | Sequence[int]) -> int | tuple[int, int]:
    lengths = tuple(size) if isinstance(size, tuple | list) else (1, size)
    if len(lengths) != 2:
        raise ValueError(f"size must be an integer or a pair of integers; got {size!r}")
    free, contracting = (check_integer("size", length, 1, 2**31 - 1) for length in lengths)
    return contracting if free == 1 else (free, contracting)
