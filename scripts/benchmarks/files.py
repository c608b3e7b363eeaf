"""Files of random bfloat16 weights in the shapes of SmolLM2-135M, and of ten such models."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import safetensors.flax
from jax import Array

import jfloat as jf
from benchmarks.timing import JFLOAT_EXECUTABLE, Comparison, ProcessCost, measure_process, time_jobs

_LAYER_SHAPES = [
    (576, 576),
    (192, 576),
    (192, 576),
    (576, 576),
    (1536, 576),
    (1536, 576),
    (576, 1536),
]
SHAPES = [(49152, 576), *(_LAYER_SHAPES + [(576,)] * 2) * 30, (576,)]


def _generate_weights(copies: int) -> dict[str, Array]:
    arrays = {
        shape: jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) for shape in set(SHAPES)
    }
    return {str(index): arrays[shape] for index, shape in enumerate(SHAPES * copies)}


def benchmark_files() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as directory:
        saved_path, packed_path, other_path = (
            Path(directory, name) for name in ("saved", "packed", "other")
        )
        weights = _generate_weights(1)

        def save_with_safetensors() -> None:
            safetensors.flax.save_file(weights, other_path)
            with other_path.open("rb") as file:
                os.fsync(file.fileno())

        seconds = time_jobs(
            {"jfloat": lambda: jf.save(saved_path, weights), "safetensors": save_with_safetensors},
            3,
        )
        yield Comparison(
            "save 269 MB", "safetensors, and fsync", seconds["jfloat"], seconds["safetensors"]
        )
        seconds = time_jobs(
            {
                "jfloat": lambda: jf.load(saved_path),
                "safetensors": lambda: safetensors.flax.load_file(other_path),
            },
            5,
        )
        yield Comparison("load 269 MB", "safetensors", seconds["jfloat"], seconds["safetensors"])

        costs: dict[str, list[ProcessCost]] = {"pack": [], "inspect": [], "unpack": []}
        for copies in (10, 1):
            jf.save(saved_path, _generate_weights(copies))
            costs["pack"].append(
                measure_process(JFLOAT_EXECUTABLE, "pack", saved_path, packed_path, "--to", "mxfp4")
            )
            costs["inspect"].append(measure_process(JFLOAT_EXECUTABLE, "inspect", packed_path))
            costs["unpack"].append(
                measure_process(JFLOAT_EXECUTABLE, "unpack", packed_path, other_path)
            )
    for name, (ten_models, one_model) in costs.items():
        yield Comparison(
            f"{name} mxfp4, ten models",
            "one model",
            ten_models.seconds,
            one_model.seconds,
            max_ratio=10,
        )
        yield Comparison(
            f"{name} mxfp4, peak memory",
            "one model",
            ten_models.peak_bytes,
            one_model.peak_bytes,
            unit="B",
        )
