"""Recipes, and their names."""

import functools
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

from jfloat import formats, quantization
from jfloat.accumulators import Accumulator, AccumulatorLike, as_accumulator
from jfloat.quantization import (
    Blocks,
    Delayed,
    OverflowPolicy,
    PerTensor,
    Quantizer,
    QuantizerLike,
    as_quantizer,
)
from jfloat.quantization.ranges import check_signed
from jfloat.rounding import Stochastic
from jfloat.validation import check_boolean, check_choice, create_unknown_name_error, init_fields

TENSORS = ("activation", "weight", "gradient")
_BACKWARD_OPERANDS = ("dgrad_gradient", "dgrad_weight", "wgrad_activation", "wgrad_gradient")
OPERANDS = ("activation", "weight", *_BACKWARD_OPERANDS)
MATMULS = frozendict(
    forward=("activation", "weight"),
    dgrad=("dgrad_gradient", "dgrad_weight"),
    wgrad=("wgrad_gradient", "wgrad_activation"),
)
BACKWARD_COUNTERPARTS = frozendict(activation="wgrad_activation", weight="dgrad_weight")
_OPTIONS = ("accumulator", "hadamard", "saturate_gradients")
_ACCUMULATOR_PREFIX = "summed by "
_FLAG_SETTINGS = frozendict(
    hadamard=("hadamard", True),
    requantize=("backward", "requantize"),
    reuse=("backward", "reuse"),
    saturating=("saturate_gradients", True),
)

type QuantizerOverride = QuantizerLike | EllipsisType | None


@dataclass(frozen=True, init=False, repr=False)
class Recipe:
    """A quantizer for each operand of a layer's three matmuls. `None` leaves it unquantized.

    For y = x @ W, they are the forward matmul (x, W), the input gradient or dgrad (dy, W), and the
    weight gradient or wgrad (x, dy).

    Args:
        activation, weight, gradient: the quantizers of x, W and dy.
        accumulator: how all three matmuls sum their products. `None` is float32, in any order.
        backward: "requantize" quantizes x and W again for each gradient matmul, as hardware does.
            "reuse" takes those of the forward pass, and is the default only if no argument
            concerns the backward pass.
        dgrad_gradient, dgrad_weight, wgrad_activation, wgrad_gradient: a quantizer or `None` for
            that one operand, instead of its tensor's.
        hadamard: whether wgrad's operands pass through NVIDIA's Hadamard transform, over each 16
            tokens, before they are quantized.
        saturate_gradients: whether a gradient that overflows an unscaled format, the format of
            its block scales, or a saturating accumulator is clamped. By default it becomes Inf or
            NaN, which dynamic loss scaling needs to detect overflow.

    Example:
        >>> jf.Recipe(activation="mxfp8", weight="mxfp4")
        <Recipe mxfp8 / mxfp4 / ->
    """

    activation: Quantizer | None
    weight: Quantizer | None
    gradient: Quantizer | None
    accumulator: Accumulator | None
    backward: str
    # Every eager call hashes its recipe, and these fields rarely distinguish two recipes.
    dgrad_gradient: Quantizer | None = field(hash=False)
    dgrad_weight: Quantizer | None = field(hash=False)
    wgrad_activation: Quantizer | None = field(hash=False)
    wgrad_gradient: Quantizer | None = field(hash=False)
    hadamard: bool
    saturate_gradients: bool = field(hash=False)

    def __init__(
        self,
        activation: QuantizerLike | None = None,
        weight: QuantizerLike | None = None,
        gradient: QuantizerLike | None = None,
        accumulator: AccumulatorLike | None = None,
        backward: str | None = None,
        *,
        dgrad_gradient: QuantizerOverride = ...,
        dgrad_weight: QuantizerOverride = ...,
        wgrad_activation: QuantizerOverride = ...,
        wgrad_gradient: QuantizerOverride = ...,
        hadamard: bool = False,
        saturate_gradients: bool = False,
    ) -> None:
        quantizers = {"activation": activation, "weight": weight, "gradient": gradient}
        overrides = dgrad_gradient, dgrad_weight, wgrad_activation, wgrad_gradient
        for operand, override in zip(_BACKWARD_OPERANDS, overrides, strict=True):
            quantizers[operand] = quantizers[get_tensor(operand)] if override is ... else override
        init_fields(
            self,
            **{name: None if q is None else as_quantizer(q) for name, q in quantizers.items()},
            accumulator=None if accumulator is None else as_accumulator(accumulator),
            hadamard=check_boolean("hadamard", hadamard),
            saturate_gradients=check_boolean("saturate_gradients", saturate_gradients),
        )
        must_requantize = hadamard or dgrad_weight is not ... or wgrad_activation is not ...
        if backward is None:
            quantizes_gradients = self.dgrad_gradient or self.wgrad_gradient
            backward = "requantize" if must_requantize or quantizes_gradients else "reuse"
        init_fields(self, backward=check_choice("backward", backward, ("requantize", "reuse")))
        if self.backward == "reuse" and must_requantize:
            raise ValueError(
                "backward='reuse' takes x and W from the forward pass, so it conflicts with "
                "hadamard, dgrad_weight and wgrad_activation: omit backward"
            )
        self.get_history_lengths()
        # A recipe without quantized gradients may be meant for the forward pass only.
        for matmul, (first_operand, _) in MATMULS.items():
            if matmul == "forward" or self.operands[first_operand]:
                self.check_accumulator(matmul)

    def __repr__(self) -> str:
        return f"<Recipe {self.short_name}>"

    @property
    def name(self) -> str:
        """The name that `as_recipe` parses: a preset's or three quantizers', and other settings."""
        if self.accumulator:
            name = self.replace(accumulator=None).name
            return f"{name}; {_ACCUMULATOR_PREFIX}{self.accumulator.name}"
        if self.saturate_gradients:
            return f"{self.replace(saturate_gradients=False).name}; saturating"
        for name, preset in PRESETS.items():
            if preset == self:
                return name
        tensors = self.activation, self.weight, self.gradient
        parts = [" / ".join(map(_format_quantizer, tensors))]
        parts += [f"{operand} {_format_quantizer(q)}" for operand, q in self._overrides.items()]
        parts += ["hadamard"] * self.hadamard
        parts += [self.backward] * ("backward" in self._get_arguments())
        return "; ".join(parts)

    @property
    def short_name(self) -> str:
        """`name` for display, without any long list of amaxes or of a codebook's values."""
        return quantization.abbreviate_name(self.name)

    @property
    def operands(self) -> dict[str, Quantizer | None]:
        """The quantizers of the six operands, by name."""
        return {operand: getattr(self, operand) for operand in OPERANDS}

    @property
    def is_unquantized(self) -> bool:
        """Whether it only sets the highest precision, as "fp32" does."""
        return not (any(self.operands.values()) or self.hadamard or self.accumulator)

    @functools.cached_property
    def is_unsigned(self) -> bool:
        """Whether no tensor's format has a negative value."""
        quantizers = self.activation, self.weight, self.gradient
        return all(quantizer and quantizer.format.min >= 0 for quantizer in quantizers)

    @property
    def _overrides(self) -> dict[str, Quantizer | None]:
        return {
            name: q for name, q in self.operands.items() if q != getattr(self, get_tensor(name))
        }

    def replace(self, **changes: Any) -> Recipe:
        """Copy the recipe with other values for some arguments.

        Args:
            **changes: arguments of `Recipe`.

        Returns:
            A new `Recipe`.

        Example:
            >>> jf.as_recipe("fp8").replace(accumulator="h100")
            <Recipe fp8; summed by h100>
        """
        return Recipe(**self._get_arguments() | changes)

    def _get_arguments(self) -> dict[str, Any]:
        """Return arguments that create this recipe, without any that follow from the others."""
        arguments = {name: getattr(self, name) for name in (*TENSORS, *_OPTIONS, *self._overrides)}
        if Recipe(**arguments).backward != self.backward:
            arguments["backward"] = self.backward
        return arguments

    def adapt_to_packed_weight(self) -> Recipe:
        """Return the recipe for an already quantized weight, which only dgrad may requantize."""
        if self.accumulator:
            raise NotImplementedError(
                "an accumulator does not support a packed weight: pass the weight dequantized, "
                "with its quantizer in the recipe"
            )
        if self.backward == "reuse":
            return self.replace(weight=None, backward="reuse")
        return self.replace(weight=None, dgrad_weight=self.dgrad_weight)

    def uses_hadamard(self, operand: str) -> bool:
        """Return whether `operand` passes through the Hadamard transform."""
        return self.hadamard and operand.startswith("wgrad")

    def get_overflow_policy(self, operand: str) -> OverflowPolicy:
        """Return what an element of `operand` becomes if it is out of its quantizer's range."""
        if get_tensor(operand) != "gradient":
            return OverflowPolicy.AUTO
        return OverflowPolicy.SATURATE if self.saturate_gradients else OverflowPolicy.NONFINITE

    def get_accumulator(self, matmul: str) -> Accumulator | None:
        """Return the accumulator of "forward", "dgrad" or "wgrad"."""
        if self.accumulator is None or matmul == "forward" or self.saturate_gradients:
            return self.accumulator
        return self.accumulator.disable_saturation()

    def check_signed_operand(self, operand: str) -> None:
        """Raise if `operand` has both signs in any model, and its quantizer would clip one."""
        quantizer = self.operands[operand]
        if quantizer and get_tensor(operand) == "gradient":
            check_signed(quantizer, f"the recipe's {operand}")
        elif quantizer and self.uses_hadamard(operand):
            check_signed(quantizer, f"the Hadamard transform of {operand}")

    def reuses_forward_operand(self, tensor: str) -> bool:
        """Return whether the backward pass uses the forward pass's "activation" or "weight"."""
        quantizer, counterpart = self.operands[tensor], BACKWARD_COUNTERPARTS[tensor]
        is_same = quantizer == self.operands[counterpart] and not self.uses_hadamard(counterpart)
        return self.backward == "reuse" or (is_same and _is_transpose_invariant(quantizer))

    def get_history_lengths(self) -> dict[str, int]:
        """Return the `Delayed.history` of each tensor that has a delayed scale."""
        lengths: dict[str, int] = {}
        for operand, quantizer in self.operands.items():
            if quantizer is None or not isinstance(scaling := quantizer.scaling, Delayed):
                continue
            is_same = lengths.setdefault(get_tensor(operand), scaling.history) == scaling.history
            if not is_same or self.uses_hadamard(operand):
                raise ValueError(
                    f"each tensor has one history of amaxes, but {operand} would need a second, "
                    "for another length or for the Hadamard transform: give it PerTensor()"
                )
        return lengths

    def check_accumulator(self, matmul: str) -> None:
        """Raise if the accumulator cannot sum the operands of "forward", "dgrad" or "wgrad"."""
        if self.accumulator is None:
            return
        first, second = MATMULS[matmul]
        is_reused = self.backward == "reuse" and matmul != "forward"
        lhs, rhs = self.operands[first], self.operands[get_tensor(second) if is_reused else second]
        lhs_format, rhs_format = (q.format if q else formats.FP32 for q in (lhs, rhs))
        blocks = [q.scaling for q in (lhs, rhs) if q and isinstance(q.scaling, Blocks)]
        try:
            self.accumulator.check_formats((lhs_format, rhs_format))
            self.accumulator.get_partial_sum_length([b.tile_shape[1] for b in blocks], 2**31)
        except ValueError as error:
            hint = "" if lhs and rhs else ". An operand without a quantizer is fp32"
            raise ValueError(f"in the {matmul} matmul, {error}{hint}") from None
        if is_reused and rhs and rhs.scale_format and not rhs.has_2d_blocks:
            raise ValueError(
                f"an accumulator sums elements that share a scale, but the {matmul} matmul reuses "
                f"{rhs.name}, whose blocks are not along its contracting axis: pass "
                "backward='requantize'"
            )


type RecipeLike = Recipe | QuantizerLike


def get_tensor(operand: str) -> str:
    """Return the tensor that `operand` is made from: "weight" for "dgrad_weight"."""
    return operand.rpartition("_")[2]


def _is_transpose_invariant(quantizer: Quantizer | None) -> bool:
    """Return whether `quantizer` gives the same result for either contracting axis of a matrix."""
    if quantizer is None:
        return True
    scaling = quantizer.scaling
    is_square = isinstance(scaling, Blocks) and len(set(scaling.tile_shape)) == 1
    return not quantizer.is_stochastic and (is_square or quantizer.scale_format is None)


def _format_quantizer(quantizer: Quantizer | None) -> str:
    return "-" if quantizer is None else quantizer.name


def _create_uniform_recipe(quantizer: Quantizer) -> Recipe:
    scaling = quantizer.scaling and quantizer.scaling.adapt_to_gradients()
    rounding = quantizer.rounding if quantizer.is_stochastic else Stochastic()
    return Recipe(quantizer, quantizer, Quantizer(quantizer.format, scaling, rounding))


_MXFP8 = Quantizer("e4m3", Blocks(32, rule="rceil"))
_AETHER_GRADIENT = Quantizer("af16", None, Stochastic(shared=16))
PRESETS = frozendict(
    fp32=Recipe(),
    **{name: Recipe(name, name, name) for name in ("tf32", "bf16", "fp16")},
    fp8=Recipe("e4m3", "e4m3", Quantizer("e5m2", PerTensor(), Stochastic())),
    fp8_delayed=Recipe("e4m3:delayed", "e4m3:delayed", "e5m2:delayed"),
    fp8_blockwise=Recipe(
        Quantizer("e4m3", Blocks(128, "fp32", min_amax=1e-4)), "e4m3:block128x128", "e4m3:block128"
    ),
    mxfp8=Recipe(_MXFP8, _MXFP8, _MXFP8),
    mxfp4=_create_uniform_recipe(as_quantizer("mxfp4")),
    nvfp4=Recipe(
        "e2m1:block16,e4m3,te,tensor",
        "e2m1:block16x16,e4m3,te,tensor",
        "e2m1:block16,e4m3,te,tensor:stochastic",
        hadamard=True,
    ),
    af8=Recipe("af8", "af8", _AETHER_GRADIENT),
    af16=Recipe("af16", "af16", _AETHER_GRADIENT),
)


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Convert a name or a quantizer to a recipe.

    Args:
        recipe: a name such as "fp8" or "mxfp8 / mxfp4 / -" in any letter case, or a `Recipe`. Or a
            quantizer, which then applies to every operand. Its gradients round stochastically,
            under scales that never clip.

    Returns:
        The `Recipe`.

    Example:
        >>> jf.as_recipe("fp8").gradient
        <Quantizer e5m2:tensor:stochastic>
    """
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str):
        return _parse_name(recipe)
    if recipe is None:
        raise TypeError(
            "recipe must be a name such as 'fp8' or a Recipe; got None: 'fp32' quantizes nothing"
        )
    return _create_uniform_recipe(as_quantizer(recipe))


@functools.lru_cache
def _parse_name(name: str) -> Recipe:
    """Parse BASE[; SETTING]..., where BASE is one name, or three with " / " between them."""
    base, *settings = (part.strip() for part in name.split(";"))
    arguments: dict[str, object] = {}
    for setting in settings:
        parameter, value = _parse_setting(setting.lower())
        if parameter in arguments or (parameter in TENSORS and " / " in base):
            raise ValueError(f"a recipe takes one {parameter}; got two in {name!r}")
        arguments[parameter] = value
    recipe = _parse_base(base)
    return recipe.replace(**arguments) if arguments else recipe


def _parse_base(name: str) -> Recipe:
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    if len(tensors := name.split(" / ")) > 1:
        if len(tensors) != len(TENSORS):
            raise ValueError(
                "a recipe's name must list three quantizers, as in 'mxfp8 / mxfp4 / -'; got "
                f"{len(tensors)} in {name!r}"
            )
        activation, weight, gradient = map(_parse_quantizer, tensors)
        return Recipe(activation, weight, gradient)
    if not quantization.is_quantizer_name(name):
        choices = {**PRESETS, **quantization.PRESETS, **formats.PRESETS}
        raise create_unknown_name_error("recipe", name, choices, ", or any eXmY")
    quantizer = as_quantizer(name)
    # "bfloat16" means the preset "bf16", which has no stochastic gradients.
    is_plain_format = quantizer == Quantizer(quantizer.format, None)
    preset = PRESETS.get(quantizer.format.name) if is_plain_format else None
    return preset or _create_uniform_recipe(quantizer)


def _parse_setting(setting: str) -> tuple[str, object]:
    """Return the parameter of `Recipe` that a part of a name sets, and its value."""
    if setting in _FLAG_SETTINGS:
        return _FLAG_SETTINGS[setting]
    if setting.startswith(_ACCUMULATOR_PREFIX):
        return "accumulator", setting.removeprefix(_ACCUMULATOR_PREFIX)
    operands = (*TENSORS, *_BACKWARD_OPERANDS)
    operand, _, quantizer = setting.partition(" ")
    if operand in operands and quantizer:
        return operand, _parse_quantizer(quantizer)
    choices = [*_FLAG_SETTINGS, f"{_ACCUMULATOR_PREFIX}NAME"]
    choices += [f"{operand} NAME" for operand in operands]
    raise create_unknown_name_error("recipe setting", setting, choices)


def _parse_quantizer(name: str) -> Quantizer | None:
    return None if name == "-" else as_quantizer(name)
