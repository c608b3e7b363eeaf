"""Which 8-bit format is best for a small CNN's weights, and where does E4M3 beat INT8?"""

import functools
import itertools
import tempfile
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from harness import Experiment, Option, Table, estimate_mean
from jax import Array
from sklearn.datasets import load_digits

import jfloat as jf

QUANTIZERS = {
    "E4M3, unscaled": "e4m3:unscaled",
    "E5M2, unscaled": "e5m2:unscaled",
    "E4M3": "e4m3",
    "E5M2": "e5m2",
    "INT8": "int8",
    "INT8, by channel": "int8:channel",
}
QUICK_QUANTIZERS = "E4M3", "INT8"
LAYERS = "Conv_0", "Conv_1", "Dense_0", "Dense_1"
OCTAVES = np.arange(0, 11)
_TEST_IMAGE_COUNT, _BATCH_SIZE = 600, 64

type Params = dict[str, dict[str, Array]]
type Carry = tuple[Params, optax.OptState]
type Weights = dict[str, np.ndarray]
"""Arrays by path. A kernel is a matrix, with a column for each output channel."""


class DigitClassifier(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for channels in 16, 32:
            x = nn.max_pool(nn.relu(nn.Conv(channels, (3, 3))(x)), (2, 2), (2, 2))
        hidden = nn.relu(nn.Dense(64)(x.reshape(len(x), -1)))
        return nn.Dense(10)(hidden)


@jax.jit
def train_classifier(key: Array, images: Array, labels: Array, batches: Array) -> Params:
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, len(batches)), weight_decay=0.01)

    def compute_loss(params: Params, indices: Array) -> Array:
        logits = DigitClassifier().apply({"params": params}, images[indices])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[indices]).mean()

    def train_step(carry: Carry, indices: Array) -> tuple[Carry, None]:
        params, state = carry
        gradients = jax.grad(compute_loss)(params, indices)
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes its int32 count with floats.
            updates, state = optimizer.update(gradients, state, params)
        return (optax.apply_updates(params, updates), state), None

    params = DigitClassifier().init(key, images[:1])["params"]
    return jax.lax.scan(train_step, (params, optimizer.init(params)), batches)[0][0]


@jax.jit
def compute_accuracy(
    weights: Weights, params_template: Params, images: Array, labels: Array
) -> Array:
    params = jax.tree.map(
        lambda x, y: x.reshape(y.shape), unflatten_dict(weights, sep="/"), params_template
    )
    return 100 * jnp.mean(DigitClassifier().apply({"params": params}, images).argmax(-1) == labels)


def unbalance_channels(weights: Weights, octaves: float, seed: int) -> Weights:
    """Scale each hidden channel up and its outgoing weights down, which preserves the function.

    Folding batch normalization into a layer leaves its channels on such different scales.
    """
    weights, rng = dict(weights), np.random.default_rng(seed)
    for layer, next_layer in itertools.pairwise(LAYERS):
        gains = 2 ** (octaves * rng.uniform(-0.5, 0.5, len(weights[f"{layer}/bias"])))
        outgoing = weights[f"{next_layer}/kernel"]
        weights[f"{next_layer}/kernel"] = outgoing / np.resize(gains, len(outgoing))[:, None]
        weights |= {
            f"{layer}/{kind}": weights[f"{layer}/{kind}"] * gains for kind in ("kernel", "bias")
        }
    return {path: x.astype(np.float32) for path, x in weights.items()}


def quantize_kernels(weights: Weights, quantizer: str) -> dict[str, jf.QuantizedArray | np.ndarray]:
    """Quantize each kernel along its inputs. The biases stay in float32."""
    return {
        path: jf.quantize(x, quantizer, axis=0) if x.ndim > 1 else x for path, x in weights.items()
    }


def train_and_measure(experiment: Experiment, names: list[str], seed: int) -> dict[str, object]:
    rng, digits = np.random.default_rng(seed), load_digits()
    images, labels = (digits.images[..., None] / 16).astype(np.float32), digits.target
    test_indices, train_indices = np.split(rng.permutation(len(labels)), [_TEST_IMAGE_COUNT])
    params = train_classifier(
        jax.random.key(seed),
        images,
        labels,
        rng.choice(train_indices, (experiment.steps, _BATCH_SIZE)),
    )
    compute_test_accuracy = functools.partial(
        compute_accuracy,
        params_template=params,
        images=images[test_indices],
        labels=labels[test_indices],
    )
    trained_weights = {
        path: np.reshape(x, (-1, x.shape[-1]) if x.ndim > 1 else -1)
        for path, x in flatten_dict(jax.device_get(params), sep="/").items()
    }
    variants = [unbalance_channels(trained_weights, octaves, seed) for octaves in OCTAVES]
    kernels = [x for weights in variants for x in weights.values() if x.ndim > 1]
    results: dict[str, object] = {
        "float32": {
            "bytes": sum(x.nbytes for x in trained_weights.values()),
            "accuracy": [compute_test_accuracy(weights) for weights in variants],
        },
        "crests": [np.abs(x).max() / np.sqrt((x**2).mean()) for x in kernels],
    }
    for name in names:
        quantized_variants = [quantize_kernels(weights, QUANTIZERS[name]) for weights in variants]
        with tempfile.TemporaryDirectory() as directory:
            jf.export(path := Path(directory, "digits.bin"), quantized_variants[0], "raw")
            raw_file_size = path.stat().st_size
        stats = jf.error_stats(trained_weights, quantized_variants[0])
        results[name] = {
            "bytes": sum(x.nbytes for x in quantized_variants[0].values()),
            "codes": raw_file_size,
            "sqnr": stats.sqnr,
            "max_error": stats.max_error,
            "accuracy": [
                compute_test_accuracy(jf.dequantize(quantized)) for quantized in quantized_variants
            ],
            "tensors": [jf.error_stats(x, QUANTIZERS[name], axis=0).sqnr for x in kernels],
        }
    return results


def run_experiment(experiment: Experiment) -> None:
    names = [*(QUICK_QUANTIZERS if experiment.quick else QUANTIZERS)]
    runs = [
        experiment.compute_once(f"seed {seed}", train_and_measure, experiment, names, seed)
        for seed in range(experiment.seeds)
    ]

    def collect_field(name: str, key: str) -> np.ndarray:
        return np.array([run[name][key] for run in runs], float)

    titles = "Each weight tensor's error", "Accuracy with unbalanced channels"
    figure, (crest_panel, imbalance_panel) = harness.create_panels(*titles)
    crest_factors = np.array([run["crests"] for run in runs])
    float32_accuracy = collect_field("float32", "accuracy")
    table: Table = {
        "float32": {
            "bytes": runs[0]["float32"]["bytes"],
            "accuracy, %": estimate_mean(float32_accuracy[:, 0]),
        }
    }
    imbalance_panel.plot(OCTAVES, float32_accuracy.mean(0), "k--", label="float32")
    for index, name in enumerate(names):
        change = collect_field(name, "accuracy") - float32_accuracy
        table[name] = {
            "bytes": runs[0][name]["bytes"],
            "accuracy, %": estimate_mean(collect_field(name, "accuracy")[:, 0]),
            "raw file": runs[0][name]["codes"],
            "SQNR, dB": collect_field(name, "sqnr").mean(),
            "largest error": collect_field(name, "max_error").max(),
            **{
                f"change at {octaves} octaves": estimate_mean(change[:, octaves])
                for octaves in (0, 6, 10)
            },
        }
        imbalance_panel.plot(OCTAVES, collect_field(name, "accuracy").mean(0), ".-", label=name)
        if ":" not in QUANTIZERS[name]:
            crest_panel.plot(
                crest_factors.flat,
                collect_field(name, "tensors").flat,
                f"C{index}.",
                ms=3,
                label=name,
            )
    crest_panel.set(
        xlabel="crest factor: largest magnitude over root mean square", ylabel="SQNR, dB"
    )
    imbalance_panel.set(
        xlabel="octaves over which the channels' scales spread", ylabel="held out, %"
    )
    crest_panel.legend(title="one scale for the tensor")
    imbalance_panel.legend()

    is_e4m3_better = collect_field("E4M3", "tensors") > collect_field("INT8", "tensors")
    crest_groups = {
        "as trained": crest_factors[:, : len(LAYERS)],
        "where INT8 has less error": crest_factors[~is_e4m3_better],
        "where E4M3 has less error": crest_factors[is_e4m3_better],
    }
    crest_table = {
        name: {"tensors": group.size, "least": group.min(), "largest": group.max()}
        for name, group in crest_groups.items()
        if group.size
    }
    experiment.write_report(figure, archive=table, crest_factor=crest_table)


if __name__ == "__main__":
    harness.main(
        run_experiment,
        steps=Option(1000, 40, "training steps"),
        seeds=Option(10, 2, "networks, each with its own held-out images"),
    )
