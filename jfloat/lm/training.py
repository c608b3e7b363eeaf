"""Train the language model under a recipe. A seed determines the initial weights and batches."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.dynamic_scale import DynamicScale
from jax import Array

from jfloat.diagnostics import Diagnosis, monitor
from jfloat.lm.llama import Llama, LlamaConfig, infer_abstract_variables
from jfloat.lm.rules import check_no_delayed_scaling, transform_llama
from jfloat.lm.text import BYTE_VOCAB_SIZE, Corpus
from jfloat.matmuls import RecipeLike, as_recipe
from jfloat.optim import quantize_state, round_params
from jfloat.pytrees import PyTree
from jfloat.quantization import Quantizer
from jfloat.transforms import scaling_state
from jfloat.transforms.linen import TransformedLinen

type LossScale = float | Literal["dynamic"]
type Model = Llama | TransformedLinen
type Tokens = Array | np.ndarray

# A run has diverged if its loss is this many times that of a uniform prediction, where it starts.
_DIVERGENCE_RATIO = 1.1


@dataclass(frozen=True)
class Settings:
    """The hyperparameters of a `Trainer`, which are the options of `jfloat compare`.

    Args:
        steps: the number of training steps.
        model: the architecture.
        batch: the number of windows in a step.
        context: the number of tokens in a window.
        learning_rate: AdamW's peak learning rate, between a linear warm-up and a cosine decay.
        validation_batches: the maximum number of batches for the validation loss.
        params: a quantizer to which the weights are rounded after each step, with no float32 copy.
            A name without a rounding mode rounds stochastically.
        moments: a quantizer in which AdamW's moments are stored, rounded in the same way.
        loss_scale: a constant factor for the loss, or "dynamic".
        accumulator: the name of an accumulator that replaces the recipe's.

    Returns:
        An immutable, hashable value.

    Example:
        >>> settings = jf.lm.Settings(100, params="bf16", loss_scale="dynamic")
        >>> settings.batch, settings.context
        (12, 64)
    """

    steps: int
    model: LlamaConfig = LlamaConfig()  # noqa: RUF009
    batch: int = 12
    context: int = 64
    learning_rate: float = 1.5e-3
    validation_batches: int = 128
    params: str | Quantizer | None = None
    moments: str | Quantizer | None = None
    loss_scale: LossScale | None = None
    accumulator: str | None = None


class Run(NamedTuple):
    """The result of training from one seed.

    Args:
        seed: the seed of the initial weights, the batches and the rounding noise.
        validation_loss: in nats per token, or `None` if the run diverged.
        step_ms: the median time of a step in milliseconds, without compilation.
        train_losses: the loss of each step, up to the last finite one.
        diagnosis: if requested, that of the last step that started from finite weights.

    Returns:
        A named tuple, as from `Trainer.run`.

    Example:
        >>> run = jf.lm.Run(seed=0, validation_loss=None, step_ms=20.0, train_losses=[5.5, 9.0])
        >>> f"diverged: {run.validation_loss is None}, steps: {len(run.train_losses)}"
        'diverged: True, steps: 2'
    """

    seed: int
    validation_loss: float | None
    step_ms: float
    train_losses: list[float]
    diagnosis: Diagnosis | None = None


class Trainer:
    """A training loop that is compiled once and can be run from any seed.

    Args:
        settings: the model and the hyperparameters.
        recipe: the recipe of the layers' projections.
        corpus: the training and validation tokens.
        diagnose: whether the run from seed 0 gets a `Diagnosis`.
        start: variables to fine-tune instead of random ones. They are not modified.

    Returns:
        A trainer with the methods `run`, `train` and `validation_loss`.

    Example:
        >>> settings = jf.lm.Settings(20, jf.lm.LlamaConfig(256, 16, 16, 1), learning_rate=0.02)
        >>> run = jf.lm.Trainer(settings, "fp32", jf.lm.Corpus.of("ab" * 500)).run(seed=0)
        >>> len(run.train_losses), run.validation_loss < run.train_losses[0]
        (20, True)
    """

    def __init__(
        self,
        settings: Settings,
        recipe: RecipeLike,
        corpus: Corpus,
        *,
        diagnose: bool = False,
        start: PyTree = None,
    ) -> None:
        corpus.check_tokens(settings.context, settings.model.vocab_size)
        if start is not None:
            expected_shapes = jax.tree.map(np.shape, infer_abstract_variables(settings.model))
            if jax.tree.map(np.shape, start) != expected_shapes:
                raise ValueError(
                    "Trainer: `start` must have the variable shapes of `settings.model`. Pass its "
                    "config as Settings(model=...)"
                )
            if corpus.train.dtype == np.uint8 and settings.model.vocab_size > BYTE_VOCAB_SIZE:
                raise ValueError(
                    f"Trainer: `corpus` has bytes as tokens, but `start` is a model with a "
                    f"vocab_size of {settings.model.vocab_size}: use Corpus.of(text, "
                    "model.tokenize), or convert the tokens to int32 if the model reads bytes"
                )
        self._settings, self._corpus = settings, corpus
        self._should_diagnose, self._start_variables = diagnose, start
        if settings.accumulator:
            recipe = as_recipe(recipe).replace(accumulator=settings.accumulator)
        self._model = transform_llama(settings.model, recipe)
        self._train_step = create_train_step(self._model, settings)
        self._compute_loss = jax.jit(functools.partial(compute_loss, self._model))

    def run(self, seed: int, on_step: Callable[[float], None] = lambda loss: None) -> Run:
        """Train from `seed`, and call `on_step` with the loss of each step."""
        return self.train(seed, on_step)[0]

    def train(
        self, seed: int, on_step: Callable[[float], None] = lambda loss: None
    ) -> tuple[Run, PyTree]:
        """Train as `run` does, and also return the final variables."""
        settings, rng = self._settings, np.random.default_rng(seed)
        init_key, rounding_key = jax.random.split(jax.random.key(seed))
        variables, state = initialize_training(settings, init_key, self._start_variables)
        apply_kwargs = {}
        if self._model.rules.is_delayed:
            inputs = np.zeros((settings.batch, settings.context), np.int32)
            apply_kwargs["scaling_state"] = scaling_state(self._model, variables, inputs)

        losses, step_seconds = [], []
        compiled_step = last_finite_inputs = None
        for step_index in range(settings.steps):
            tokens = self._corpus.sample_train_batch(rng, settings.batch, settings.context)
            key = jax.random.fold_in(rounding_key, step_index)
            arguments = variables, state, tokens, key, apply_kwargs
            compiled_step = compiled_step or self._train_step.lower(*arguments).compile()
            if self._should_diagnose and seed == 0:
                # The step donates these arrays, so they are copied.
                copies = jax.tree.map(np.array, (variables, state.loss_scaler))
                if all(np.isfinite(x).all() for x in jax.tree.leaves(copies)):
                    last_finite_inputs = *copies, tokens, key
            start_time = time.perf_counter()
            variables, state, loss = jax.block_until_ready(compiled_step(*arguments))
            step_seconds.append(time.perf_counter() - start_time)
            if not math.isfinite(loss):
                break
            losses.append(float(loss))
            on_step(losses[-1])

        key = jax.random.fold_in(rounding_key, settings.steps)
        final_loss = self._compute_validation_loss(variables, key, apply_kwargs)
        max_loss = _DIVERGENCE_RATIO * math.log(settings.model.vocab_size)
        is_valid = len(losses) == settings.steps and final_loss < max_loss
        validation_loss = final_loss if is_valid else None
        diagnosis = None
        if last_finite_inputs:
            diagnosis = diagnose_step(self._model, *last_finite_inputs, apply_kwargs)
        step_ms = 1e3 * float(np.median(step_seconds))
        return Run(seed, validation_loss, step_ms, losses, diagnosis), variables

    def validation_loss(self, variables: PyTree) -> float:
        """Return the validation loss of `variables` under this trainer's recipe."""
        check_no_delayed_scaling(self._model)
        return self._compute_validation_loss(variables, jax.random.key(0), {})

    def _compute_validation_loss(
        self, variables: PyTree, key: Array, apply_kwargs: dict[str, PyTree]
    ) -> float:
        settings = self._settings
        batches = self._corpus.get_validation_batches(
            settings.batch, settings.context, settings.validation_batches
        )
        losses = [
            self._compute_loss(variables, tokens, batch_key, apply_kwargs)
            for tokens, batch_key in zip(batches, jax.random.split(key, len(batches)), strict=True)
        ]
        return float(np.mean(losses))


class TrainState(NamedTuple):
    optimizer_state: PyTree
    loss_scaler: DynamicScale | None


@jax.jit(static_argnames="settings")
def initialize_training(
    settings: Settings, key: Array, start: PyTree = None
) -> tuple[PyTree, TrainState]:
    """Return random variables, or a copy of `start` that a step may donate, and their state."""
    if start is None:
        variables = Llama(settings.model).init(key, np.zeros((1, settings.context), np.int32))
    else:
        variables = jax.tree.map(jnp.copy, start)
    optimizer_state = create_optimizer(settings, key).init(variables)
    return variables, TrainState(optimizer_state, _create_loss_scaler(settings.loss_scale))


def create_train_step(model: Model, settings: Settings) -> jax.stages.Wrapped:
    # This key is unused: the optimizer's rounding seeds are in its state.
    optimizer = create_optimizer(settings, jax.random.key(0))

    @jax.jit(donate_argnames=("variables", "state"))
    def train_step(
        variables: PyTree,
        state: TrainState,
        tokens: Array,
        key: Array,
        apply_kwargs: dict[str, PyTree],
    ) -> tuple[PyTree, TrainState, Array]:
        loss_scaler, loss, gradients = _compute_gradients(
            model, variables, state.loss_scaler, tokens, key, apply_kwargs
        )
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, variables)
        variables = optax.apply_updates(variables, updates)
        return variables, TrainState(optimizer_state, loss_scaler), loss

    return train_step


@jax.jit(static_argnames="model")
def diagnose_step(
    model: TransformedLinen,
    variables: PyTree,
    loss_scaler: DynamicScale | None,
    tokens: Tokens,
    key: Array,
    apply_kwargs: dict[str, PyTree],
) -> Diagnosis:
    """Measure every operand in one forward and backward pass."""
    step_monitor = monitor(model, variables, tokens[:, :-1])
    apply_kwargs = apply_kwargs | {"rounding_monitor": step_monitor}
    _compute_gradients(model, variables, loss_scaler, tokens, key, apply_kwargs)
    return step_monitor.read()


def compute_loss(
    model: Model, variables: PyTree, tokens: Tokens, key: Array, apply_kwargs: dict[str, PyTree]
) -> Array:
    """Return the mean next-token loss on `tokens` [batch, context + 1], in nats."""
    logits = model.apply(variables, tokens[:, :-1], rngs={"rounding": key}, **apply_kwargs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def _compute_gradients(
    model: Model,
    variables: PyTree,
    loss_scaler: DynamicScale | None,
    tokens: Tokens,
    key: Array,
    apply_kwargs: dict[str, PyTree],
) -> tuple[DynamicScale | None, Array, PyTree]:
    """Return the updated loss scaler, the loss and the unscaled gradients."""

    def loss_function(variables: PyTree) -> Array:
        return compute_loss(model, variables, tokens, key, apply_kwargs)

    if loss_scaler is None:
        return None, *jax.value_and_grad(loss_function)(variables)
    loss_scaler, _, loss, gradients = loss_scaler.value_and_grad(loss_function)(variables)
    return loss_scaler, loss, gradients


def _create_loss_scaler(loss_scale: LossScale | None) -> DynamicScale | None:
    if loss_scale is None:
        return None
    if loss_scale == "dynamic":
        return DynamicScale(growth_interval=100)
    return DynamicScale(growth_factor=1.0, backoff_factor=1.0, scale=loss_scale)


def create_optimizer(settings: Settings, key: Array) -> optax.GradientTransformation:
    """Create AdamW with gradient clipping. `key` seeds the rounding of weights and moments."""
    peak, params, moments = settings.learning_rate, settings.params, settings.moments
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=peak / 10,
        peak_value=peak,
        warmup_steps=settings.steps // 10,
        decay_steps=settings.steps,
        end_value=peak / 50,
    )
    adamw = _allow_dtype_promotion(optax.adamw(schedule, b2=0.95, weight_decay=0.1))
    if moments:
        adamw = quantize_state(adamw, moments, rounding=_select_rounding(moments), key=key)
    stages = [optax.clip_by_global_norm(1.0), adamw]
    if params:
        stages.append(round_params(params, rounding=_select_rounding(params), key=key))
    optimizer = optax.chain(*stages)
    if settings.model.scan_layers and (params or moments):
        optimizer = _apply_per_layer(optimizer, settings.model.num_hidden_layers)
    if settings.loss_scale == "dynamic":
        optimizer = optax.apply_if_finite(optimizer, settings.steps)
    return optimizer


def check_optimizer_quantizers(params: str | None, moments: str | None) -> None:
    """Raise, before any training, if AdamW cannot use these `Settings.params` and `moments`."""
    optimizer = create_optimizer(Settings(1, params=params, moments=moments), jax.random.key(0))
    jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), {"weight": jnp.ones(2)})


def _allow_dtype_promotion(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Optax mixes its int32 step count with floats, which strict dtype promotion rejects."""

    def update(gradients: PyTree, state: PyTree, variables: PyTree) -> tuple[PyTree, PyTree]:
        with jax.numpy_dtype_promotion("standard"):
            return optimizer.update(gradients, state, variables)

    return optax.GradientTransformation(optimizer.init, update)


def _select_rounding(quantizer: str | Quantizer) -> str | None:
    """Return `None`, which is the quantizer's own rounding, unless it is a name without one."""
    has_rounding = isinstance(quantizer, Quantizer) or quantizer.count(":") > 1
    return None if has_rounding else "stochastic"


def _apply_per_layer(
    optimizer: optax.GradientTransformation, layer_count: int
) -> optax.GradientTransformation:
    """Unstack the scanned layers for `optimizer`, so that they do not share a scale."""

    def replace_layers(variables: PyTree, layers: PyTree) -> PyTree:
        return {"params": variables["params"] | {"layers": layers}}

    def unstack_layers(variables: PyTree) -> PyTree:
        stack = variables["params"]["layers"]
        layers = [jax.tree.map(itemgetter(index), stack) for index in range(layer_count)]
        return replace_layers(variables, layers)

    def init(variables: PyTree) -> PyTree:
        return optimizer.init(unstack_layers(variables))

    def update(gradients: PyTree, state: PyTree, variables: PyTree) -> tuple[PyTree, PyTree]:
        updates, state = optimizer.update(
            unstack_layers(gradients), state, unstack_layers(variables)
        )
        stack = jax.tree.map(lambda *layers: jnp.stack(layers), *updates["params"]["layers"])
        return replace_layers(updates, stack), state

    return optax.GradientTransformation(init, update)
