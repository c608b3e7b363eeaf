"""Published results must be reproducible, so no quantized bit differs from commit e3b7d5c's.

The exception is "operands nvfp4", which was recorded again to follow Transformer Engine.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests import transformer_engine as te
from tests.release.cases import CASES, compute_digest, generate_values

DIGESTS = json.loads(Path(__file__).with_name("digests.json").read_text())


@pytest.mark.parametrize("name", DIGESTS)
def test_bits_equal_released_bits(name):
    assert compute_digest(CASES[name]()) == DIGESTS[name]


def test_recorded_nvfp4_operands_match_transformer_engine():
    x = generate_values(2, (144, 144), 8, 4)
    activation, weight, dgrad_gradient, dgrad_weight, *wgrad_results = CASES["operands nvfp4"]()
    # Both operands of wgrad are transformed, so this orthogonal matrix recovers the quantized one.
    hadamard = te.apply_hadamard(np.eye(144))
    wgrad_activation, wgrad_gradient = hadamard @ wgrad_results[0].T, hadamard @ wgrad_results[1]
    for actual, source, block_shape, is_stochastic in [
        (activation, x, (1, 16), False),
        (weight, x, (16, 16), False),
        (dgrad_weight.T, x, (16, 16), False),
        (wgrad_activation, te.apply_hadamard(x), (16, 1), False),
        (dgrad_gradient, x, (1, 16), True),
        (wgrad_gradient, te.apply_hadamard(x), (16, 1), True),
    ]:
        elements, scales, tensor_scale = te.quantize_nvfp4(source, block_shape)
        actual_elements, exact = np.array([actual, source]) / (scales * tensor_scale)
        if is_stochastic:  # Each element is the nearest value of E2M1, or the other neighbour.
            grid = np.unique(np.arange(16, dtype=np.uint8).view(te.E2M1).astype(float))
            indices = np.searchsorted(grid, exact) - (actual_elements < exact)
            neighbours = grid[np.clip(indices, 0, len(grid) - 1)]
            elements = np.where(np.abs(actual_elements - elements) < 1e-4, elements, neighbours)
        np.testing.assert_allclose(actual_elements, elements, rtol=0, atol=1e-4)
