"""Compare a model's predictions under recipes with its unquantized predictions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import Array
from numpy.typing import ArrayLike

from jfloat import backends, validation
from jfloat.diagnostics import Diagnosis, count_weight_bits
from jfloat.lm.llama import LlamaConfig
from jfloat.lm.pretrained import Pretrained
from jfloat.lm.rules import (
    UNQUANTIZED,
    RuleOverrides,
    check_no_delayed_scaling,
    get_head_name,
    transform_llama,
)
from jfloat.lm.text import validate_tokens
from jfloat.lm.training import diagnose_step
from jfloat.matmuls import MATMULS, OPERANDS, Recipe, RecipeLike, as_recipe
from jfloat.pytrees import PyTree
from jfloat.quantization import is_quantized
from jfloat.transforms import find_decisions
from jfloat.transforms.linen import TransformedLinen

DEFAULT_CONTEXT = 1024
_MAX_CONTEXT = 8192


class Score(NamedTuple):
    """The metrics of one recipe. Each array has an element for each predicted token.

    Args:
        losses: the loss under the recipe, in nats.
        divergences: KL(unquantized || quantized) over the whole vocabulary, in nats.
        agreements: whether both models have the same most likely token.
        unquantized_losses: the loss in float32, in nats.
        bits_per_weight: the mean over the layers' projections, and over the head if it is
            quantized, including scales. A weight that is already packed counts at its stored size.

    Returns:
        A named tuple, as from `evaluate`. Its properties `perplexity`, `unquantized_perplexity`,
        `kl_divergence` and `top1_agreement` summarize the arrays.

    Example:
        >>> losses, agreements = np.log([2.0, 8.0]), np.array([True, False])
        >>> score = jf.lm.Score(losses, np.zeros(2), agreements, losses, bits_per_weight=8.0)
        >>> round(score.perplexity, 3), score.top1_agreement
        (4.0, 0.5)
    """

    losses: np.ndarray
    divergences: np.ndarray
    agreements: np.ndarray
    unquantized_losses: np.ndarray
    bits_per_weight: float

    @property
    def perplexity(self) -> float:
        return _compute_perplexity(self.losses)

    @property
    def unquantized_perplexity(self) -> float:
        return _compute_perplexity(self.unquantized_losses)

    @property
    def kl_divergence(self) -> float:
        return float(self.divergences.mean(dtype=float))

    @property
    def top1_agreement(self) -> float:
        return float(self.agreements.mean())


def _compute_perplexity(losses: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(losses.mean(dtype=float)))


def evaluate(
    model: Pretrained,
    tokens: ArrayLike,
    recipes: Sequence[RecipeLike],
    *,
    rules: RuleOverrides | None = None,
    weights_only: bool = False,
    context: int | None = None,
    seed: int = 0,
    on_pass: Callable[[int], None] = lambda token_count: None,
) -> list[Score]:
    """Measure how each recipe, applied to the layers' projections, changes a model's predictions.

    Args:
        model: the model.
        tokens: a one-dimensional integer array. It is split into windows of `context` tokens, and
            all tokens but the first of each window are predicted.
        recipes: the recipes, or their names.
        rules: globs over matmul names, each with a recipe that overrides every one of `recipes`.
            `None` is float32.
        weights_only: whether activations stay in float32, under `rules` too.
        context: the number of tokens in a window. `None` is 1024, or the model's limit if lower.
        seed: the seed of stochastic rounding.
        on_pass: called with the length of the window after each forward pass under a recipe.

    Returns:
        A `Score` for each recipe.

    Example:
        >>> config = jf.lm.LlamaConfig(256, 32, 32, 1)
        >>> init = jax.jit(jf.lm.Llama(config).init)
        >>> model = jf.lm.Pretrained(config, init(jax.random.key(0), jnp.zeros((1, 1), int)))
        >>> (score,) = jf.lm.evaluate(model, model.tokenize("a text"), ["mxfp4"], weights_only=True)
        >>> score.bits_per_weight, score.losses.shape, score.kl_divergence > 0
        (4.25, (5,), True)
    """
    if isinstance(recipes, str) or not recipes:
        raise TypeError(
            f"evaluate: `recipes` must be a non-empty list such as ['fp8']; got {recipes!r}"
        )
    windows = _split_into_windows(model, tokens, context)
    reference_model = transform_llama(model.config, UNQUANTIZED)
    candidates = [_apply_recipe(model.config, recipe, rules, weights_only) for recipe in recipes]
    bits = [_compute_bits_per_weight(candidate, model, windows[0]) for candidate in candidates]
    metrics: list[list[tuple[np.ndarray, ...]]] = [[] for _ in candidates]
    # Windows are the outer loop, so that each one's reference logits are computed once and freed.
    for window_index, window in enumerate(windows):
        inputs = model.variables, window, jax.random.fold_in(jax.random.key(seed), window_index)
        reference_logits = _compute_logits(reference_model, *inputs)
        for candidate, window_metrics in zip(candidates, metrics, strict=True):
            is_reference = candidate == reference_model
            logits = reference_logits if is_reference else _compute_logits(candidate, *inputs)
            window_metrics.append(jax.device_get(_compare_logits(logits, reference_logits, window)))
            on_pass(len(window))
    return [
        Score._make([*map(np.concatenate, zip(*window_metrics, strict=True)), bits_per_weight])
        for window_metrics, bits_per_weight in zip(metrics, bits, strict=True)
    ]


def diagnose(
    model: Pretrained,
    tokens: ArrayLike,
    recipe: RecipeLike,
    *,
    rules: RuleOverrides | None = None,
    weights_only: bool = False,
    context: int | None = None,
    seed: int = 0,
) -> Diagnosis:
    """Measure the quantization error of each activation and weight, in `evaluate`'s first window.

    Args:
        model: the model.
        tokens: a one-dimensional integer array, of which the first `context` are used.
        recipe: the recipe of the layers' projections, or its name.
        rules: globs over matmul names, each with a recipe that overrides `recipe`.
        weights_only: whether activations stay in float32, under `rules` too.
        context: the number of tokens in the window. `None` is 1024, or the model's limit if lower.
        seed: the seed of stochastic rounding.

    Returns:
        A `Diagnosis` of the forward operands.

    Example:
        >>> config = jf.lm.LlamaConfig(256, 16, 16, 1)
        >>> init = jax.jit(jf.lm.Llama(config).init)
        >>> model = jf.lm.Pretrained(config, init(jax.random.key(0), jnp.zeros((1, 1), int)))
        >>> diagnosis = jf.lm.diagnose(model, model.tokenize("a text"), "e2m1:unscaled")
        >>> diagnosis.rows()[0].underflow > 0.99  # The weights are too small for unscaled E2M1.
        True
    """
    # A monitor records in the backward pass. With remat, that keeps only each layer's input.
    config = dataclasses.replace(model.config, remat_layers=True)
    window = _split_into_windows(model, tokens, context)[0]
    key = jax.random.fold_in(jax.random.key(seed), 0)
    transformed = _apply_recipe(config, recipe, rules, weights_only)
    diagnosis = diagnose_step(transformed, model.variables, None, window[None], key, {})
    is_reported_matmul = [
        not (name.startswith("@") and matmul_recipe.is_unquantized)
        for name, matmul_recipe in zip(diagnosis.names, diagnosis.recipes, strict=True)
    ]
    is_reported = np.outer(is_reported_matmul, np.isin(OPERANDS, MATMULS["forward"]))
    return dataclasses.replace(diagnosis, measured=diagnosis.measured & is_reported)


def _split_into_windows(
    model: Pretrained, tokens: ArrayLike, context: int | None
) -> list[np.ndarray]:
    if not isinstance(model, Pretrained):
        raise TypeError(
            f"`model` must be a Pretrained, as from load_pretrained; got {type(model).__name__}"
        )
    tokens = validate_tokens(tokens, model.config.vocab_size).astype(np.int32)
    context = model.resolve_context(context, DEFAULT_CONTEXT)
    context = validation.check_integer("context", context, 2, _MAX_CONTEXT)
    if tokens.size < 2:
        raise ValueError(f"a prediction needs at least 2 tokens; got {tokens.size}")
    return [tokens[start : start + context] for start in range(0, tokens.size - 1, context)]


def _apply_recipe(
    config: LlamaConfig, recipe: RecipeLike, rules: RuleOverrides | None, weights_only: bool
) -> TransformedLinen:
    def resolve_recipe(recipe_like: RecipeLike | None) -> Recipe:
        full = as_recipe(UNQUANTIZED if recipe_like is None else recipe_like)
        return Recipe(weight=full.weight, accumulator=full.accumulator) if weights_only else full

    overrides = {glob: resolve_recipe(override) for glob, override in (rules or {}).items()}
    for glob, override in overrides.items():
        if weights_only and glob.startswith("@") and override.weight:
            raise ValueError(
                f"the rule {glob!r} quantizes attention matmuls, which have no weights, but only "
                "weights are to be quantized: remove the rule, or quantize activations too"
            )
    transformed = transform_llama(config, resolve_recipe(recipe), overrides)
    check_no_delayed_scaling(transformed)
    return transformed


def _compute_bits_per_weight(
    transformed: TransformedLinen, model: Pretrained, window: np.ndarray
) -> float:
    weights = flatten_dict(model.variables["params"], sep="/")
    bit_count = weight_count = 0.0
    for decision in find_decisions(transformed, model.variables, window[None]):
        site, quantizer = decision.site, decision.recipe and decision.recipe.weight
        if site.name.startswith("@"):
            continue
        # A packed weight enters its matmul as it is, instead of the recipe's quantized weight.
        if is_quantized(weight := weights[site.name]):
            layer_bits = 8 * weight.nbytes * site.weight_matrices.size / weight.size
        elif quantizer or site.name != get_head_name(model.config):
            layer_bits = count_weight_bits(site.weight_matrices, quantizer)
        else:
            continue
        bit_count += len(decision.layer_indices) * layer_bits
        weight_count += len(decision.layer_indices) * site.weight_matrices.size
    return bit_count / weight_count


@jax.jit(static_argnames="model")
def _compute_logits(model: TransformedLinen, variables: PyTree, window: Array, key: Array) -> Array:
    """Return the logits that predict `window[1:]`."""
    return model.apply(variables, window[None, :-1], rngs={"rounding": key})[0]


@jax.jit
def _compare_logits(logits: Array, reference_logits: Array, window: Array) -> tuple[Array, ...]:
    """Return the four arrays of a `Score`."""

    def compare_position(inputs: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        (log_probs, reference), token = map(jax.nn.log_softmax, inputs[:2]), inputs[2]
        # Rounding errors can make the divergence slightly negative.
        divergence = jnp.maximum((jnp.exp(reference) * (reference - log_probs)).sum(), 0)
        agrees = (log_probs.argmax() == reference.argmax()) & ~jnp.isnan(divergence)
        return -log_probs[token], divergence, agrees, -reference[token]

    return backends.map_rows(compare_position, (logits, reference_logits, window[1:]))
