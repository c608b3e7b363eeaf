"""`transform` finds exactly the layers of random models, whatever the batch size."""

import os

import jax
import numpy as np
import pytest

import jfloat as jf
from tests.transforms.analysis import generator
from tests.transforms.analysis.generator import RECIPE, TOKEN_COUNT, WIDTH, Builder

SEEDS = range(int(os.environ.get("JFLOAT_MODEL_COUNT", 48)))
# A batch of one, one as long as another axis, and batches smaller and larger than a weight.
BATCH_SIZES = 1, TOKEN_COUNT, WIDTH, 65


@pytest.fixture(autouse=True)
def _allow_rank_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def sample_batch(batch_size):
    return np.float32(np.random.default_rng(1).normal(size=(batch_size, TOKEN_COUNT, WIDTH)))


def build_model(seed):
    builder = Builder(seed, {})
    jax.eval_shape(builder.run, sample_batch(2))
    return builder, jf.transform(lambda params, x: Builder(seed, params).run(x), RECIPE)


@pytest.mark.parametrize("seed", SEEDS)
def test_audit_has_one_recipe_for_each_layer_at_every_batch_size(seed):
    builder, model = build_model(seed)
    first, *others = (
        [(row.name, row.recipe, row.reason) for row in jf.audit(model, builder.params, x)]
        for x in map(sample_batch, BATCH_SIZES)
    )
    assert sum(recipe is not None for _, recipe, _ in first) == builder.layer_count, builder.parts
    assert others == [first] * len(others), builder.parts


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_result_equals_model_written_with_fake_quantize(seed):
    builder, model = build_model(seed)
    for x in map(sample_batch, (1, 65)):
        expected = Builder(seed, builder.params, is_quantized=True).run(x)
        error = np.abs(model(builder.params, x) - expected) / np.abs(expected).mean()
        # Another order of summation can move an activation across a rounding boundary.
        assert np.median(error) < 1e-4, builder.parts


def test_seeds_cover_every_part():
    parts = {part for seed in SEEDS[::2] for part in build_model(seed)[0].parts}
    functions = *generator.STEMS, *generator.BLOCKS, *generator.WEIGHTS, *generator.PRODUCTS
    assert parts == {function.__name__ for function in functions}
