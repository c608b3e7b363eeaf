"""Models and their training steps: stock, with jfloat, with qwix or with Flax's FP8 layers.

Every variant quantizes the layers whose names end in `_proj`.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
import qwix
from flax import linen as nn
from jax import Array

import jfloat as jf
from benchmarks.timing import Job
from jfloat.lm.rules import transform_llama
from jfloat.lm.training import create_optimizer
from jfloat.pytrees import PyTree

KEY = jax.random.key(0)
OPTIMIZER = create_optimizer(jf.lm.Settings(1000), KEY)
# qwix's qtype and block size for the recipes that it supports. It has no Hadamard transform.
QWIX_TYPES = {
    "fp8": (jnp.float8_e4m3fn, None),
    "int8:channel": ("int8", None),
    "fp8_blockwise": (jnp.float8_e4m3fn, 128),
    "mxfp8": ("mxfp8", 32),
    "mxfp4": ("mxfp4", 32),
    "nvfp4": ("nvfp4", 16),
}
_FLAX_FP8_COLLECTION = "_overwrite_with_gradient"


class Model(Protocol):
    """The part of a Linen module's interface that every variant has."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def apply(self) -> Callable[..., PyTree]: ...


class CompiledStep(NamedTuple):
    job: Job
    compile_seconds: float


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index in range(3):
            x = nn.relu(nn.Dense(1024, name=f"dense{index}_proj")(x))
        return nn.Dense(10, name="head")(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.relu(nn.Conv(32, (3, 3), name="stem")(x))
        for index, (features, stride) in enumerate([(32, 1), (64, 2), (64, 1), (128, 2)]):
            x = nn.relu(nn.Conv(features, (3, 3), stride, name=f"conv{index}_proj")(x))
        return nn.Dense(10, name="head")(x.mean((1, 2)))


class Workload(NamedTuple):
    name: str
    module: nn.Module
    inputs: Array
    labels: Array

    def apply_recipe(self, recipe: jf.Recipe | str) -> Model:
        if isinstance(self.module, jf.lm.Llama):
            return transform_llama(self.module.config, recipe)
        return jf.transform(self.module, {"*_proj/*": recipe, "*": "fp32"})

    def create_peer_models(self) -> dict[str, tuple[str, Model]]:
        """For each recipe that a peer supports, return the peer's name and its model."""
        # For convolutions, qwix has no block scales and Flax has no FP8 layer.
        is_convolutional = isinstance(self.module, CNN)
        recipes = [
            recipe
            for recipe, (_, block_size) in QWIX_TYPES.items()
            if not (block_size and is_convolutional)
        ]
        models = {recipe: ("qwix", self._apply_qwix(recipe)) for recipe in recipes}
        if not is_convolutional:
            models["fp8_delayed"] = "Flax", _FlaxFp8Model(self.module)
        return models

    def _apply_qwix(self, recipe: str) -> Model:
        """Quantize the same layers to the same types. qwix does not round floats stochastically."""
        qtype, block_size = QWIX_TYPES[recipe]
        options: dict[str, object] = {"weight_qtype": qtype, "act_qtype": qtype, "bwd_qtype": qtype}
        if recipe == "fp8":
            options["disable_channelwise_axes"] = True
            if not isinstance(self.module, CNN):  # qwix's convolutions take only one type.
                options["bwd_qtype"] = jnp.float8_e5m2
        if block_size:
            # qwix's blocks of tokens must divide the sequence length.
            options |= {
                "tile_size": block_size,
                "additional_qt_config": {"dlhs_tile_size": block_size},
            }
            options["bwd_weight_grad_tile_size"] = min(block_size, self.labels.shape[-1])
        operations = "dot_general", "conv_general_dilated"
        rule = qwix.QtRule(module_path=".*_proj", op_names=operations, **options)
        return qwix.quantize_model(self.module, qwix.QtProvider([rule]))

    def compile_step(self, model: Model, is_monitored: bool = False) -> CompiledStep:
        """Compile one step of AdamW."""
        variables, apply_kwargs = jax.jit(model.init)(KEY, self.inputs), {}
        if hasattr(model, "rules") and model.rules.is_delayed:
            apply_kwargs["scaling_state"] = jf.scaling_state(model, variables, self.inputs)
        if is_monitored:
            apply_kwargs["rounding_monitor"] = jf.monitor(model, variables, self.inputs)

        def compute_loss(
            variables: PyTree, x: Array, labels: Array, key: Array, apply_kwargs: PyTree
        ) -> Array:
            logits = model.apply(variables, x, rngs={"rounding": key}, **apply_kwargs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        def train_step(variables: PyTree, state: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
            gradients = jax.grad(compute_loss)(variables, *args)
            updates, state = OPTIMIZER.update(gradients["params"], state, variables["params"])
            fp8_state = {
                name: value for name, value in gradients.items() if name == _FLAX_FP8_COLLECTION
            }
            return {"params": optax.apply_updates(variables["params"], updates), **fp8_state}, state

        state = [variables, OPTIMIZER.init(variables["params"])]
        step_inputs = self.inputs, self.labels, KEY, apply_kwargs
        jax.clear_caches()  # qwix patches JAX while it traces, and that leaks through the caches.
        start = time.perf_counter()
        compiled = jax.jit(train_step, donate_argnums=(0, 1)).lower(*state, *step_inputs).compile()
        seconds = time.perf_counter() - start

        def run_step() -> object:
            state[:] = compiled(*state, *step_inputs)
            return state, apply_kwargs["rounding_monitor"].read() if is_monitored else None

        return CompiledStep(run_step, seconds)


class _FlaxFp8Model(NamedTuple):
    """A model as if its layers had been written with `dot_general_cls=nn.Fp8DotGeneral`."""

    module: nn.Module

    def init(self, *args: Array) -> PyTree:
        with nn.intercept_methods(_intercept_with_fp8):
            return self.module.init(*args)

    def apply(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        with nn.intercept_methods(_intercept_with_fp8):
            return self.module.apply(*args, **kwargs)


def _intercept_with_fp8(
    method: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: nn.module.InterceptorContext,
) -> object:
    if isinstance(context.module, nn.Dense) and context.module.name.endswith("_proj"):
        object.__setattr__(context.module, "dot_general_cls", nn.Fp8DotGeneral)
    return method(*args, **kwargs)


def _create_transformer(width: int, batch: int) -> Workload:
    config = jf.lm.LlamaConfig(hidden_size=width, intermediate_size=3 * width)
    tokens = jax.random.randint(KEY, (batch, 65), 0, config.vocab_size)
    return Workload(f"width {width}", jf.lm.Llama(config), tokens[:, :-1], tokens[:, 1:])


def _create_classifier(module: nn.Module, *shape: int) -> Workload:
    labels = jax.random.randint(KEY, shape[:1], 0, 10)
    return Workload(type(module).__name__, module, jax.random.normal(KEY, shape), labels)


TRANSFORMERS = _create_transformer(128, 12), _create_transformer(512, 16)
CLASSIFIERS = _create_classifier(MLP(), 256, 768), _create_classifier(CNN(), 32, 32, 32, 3)
