import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.diagnostics.helpers import MXFP4_WEIGHTS, PARAMS, W, X, compute_losses
from tests.oracle import TABLES


def test_rows_measure_each_matmul_separately_in_descending_distance():
    loss = jf.transform(compute_losses, {"head": "fp32", "*": MXFP4_WEIGHTS})
    rows = jf.sensitivity(loss, PARAMS, X)
    weights = {"large": 9 * W, "stack#1": 3 * W, "tied[0]": 2 * W, "stack#0": W / 3}
    changes = {
        name: (X @ (oracle.fake_quantize_mx(TABLES["e2m1"], w, 0) - w)).sum(1)
        for name, w in weights.items()
    }
    distances = {name: np.sqrt((change**2).mean()) for name, change in changes.items()}
    assert [row.name for row in rows] == sorted(distances, key=distances.get, reverse=True)
    for row in rows:
        expected = changes[row.name].mean(), distances[row.name]
        assert (row.change, row.distance) == pytest.approx(expected, abs=1e-3)
    assert repr(rows).splitlines()[1].startswith("large ")


def test_rules_without_quantized_matmul_raise():
    with pytest.raises(ValueError, match="the rules quantize no matmul"):
        jf.sensitivity(jf.transform(compute_losses, "fp32"), PARAMS, X)
