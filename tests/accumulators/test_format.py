import functools

import jax
import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.accumulators.reference import (
    compute_matmul,
    create_format_dot,
    sample_operands,
    sum_in_chunks,
    sum_pairwise,
    sum_sequentially,
)
from tests.oracle import INF, NAN, TABLES, assert_bits_equal

FP8_PAIR, FP32_PAIR = ("e4m3", "e5m2"), ("fp32", "fp32")
REFERENCE_DOTS = {
    "bf16:chunk32": create_format_dot(
        functools.partial(sum_in_chunks, chunk_length=32), TABLES["bf16"]
    ),
    "bf16:pairwise": create_format_dot(sum_pairwise, TABLES["bf16"]),
    "af16:toward_zero,pairwise": create_format_dot(sum_pairwise, TABLES["af16"], "toward_zero"),
    "e4m3": create_format_dot(sum_sequentially, TABLES["e4m3"]),
    "hif8:nearest_away": create_format_dot(sum_sequentially, TABLES["hif8"], "nearest_away"),
    "int8": create_format_dot(sum_sequentially, oracle.create_integer_codebook(8)),
    "nf4": create_format_dot(sum_sequentially, oracle.Codebook(oracle.NF4_VALUES), "nearest"),
    "fp32": create_format_dot(sum_sequentially, "fp32"),
}


@pytest.mark.parametrize("mode", oracle.DETERMINISTIC_MODES)
@pytest.mark.parametrize("formats", [FP8_PAIR, FP32_PAIR], ids=["fp8", "fp32"])
def test_sequential_sum_rounds_each_multiply_add_once(mode, formats):
    a, b = sample_operands(formats, 200, ((-9, 2), (-16, 2)))
    expected = compute_matmul(create_format_dot(sum_sequentially, TABLES["fp16"], mode), a, b)
    assert_bits_equal(jf.FormatAccumulator("fp16", mode).mma(a, b, None, formats), expected)


@pytest.mark.parametrize("c", [None, np.float32([0, 1 / 3, -300])], ids=["no_addend", "addend"])
@pytest.mark.parametrize("name", REFERENCE_DOTS)
def test_format_and_summation_order_match_reference(name, c):
    a, b = sample_operands(FP8_PAIR, 173, ((-9, 3), (-16, 4)))
    expected = compute_matmul(REFERENCE_DOTS[name], a, b, c)
    assert_bits_equal(jf.as_accumulator(name).mma(a, b, c, FP8_PAIR), expected)


@pytest.mark.parametrize("name", ["bf16:pairwise", "fp32"])
def test_sums_of_subnormals_match_reference(name):
    (a, b), c = sample_operands(FP32_PAIR, 64, ((-149, -120), (-12, 0))), np.float32(3e-45)
    expected = compute_matmul(REFERENCE_DOTS[name], a, b, c)
    assert_bits_equal(jf.as_accumulator(name).mma(a, b, c, FP32_PAIR), expected)


@pytest.mark.parametrize(
    "order", ["", ",chunk100", ",pairwise"], ids=["sequential", "chunked", "pairwise"]
)
def test_stochastic_sums_are_unbiased_where_rounding_to_nearest_stagnates(order):
    a, b = np.full((64, 1000), 0.75, np.float32), np.ones((1000, 64), np.float32)
    accumulator = jf.as_accumulator(f"e5m4:stochastic{order}")
    first, second = (np.float64(accumulator.mma(a, b, key=jax.random.key(i))) for i in (0, 1))
    assert first.mean() == pytest.approx(750, abs=4 * first.std() / 64)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.07
    assert abs(np.corrcoef(first[1:].ravel(), first[:-1].ravel())[0, 1]) < 0.07
    assert (jf.FormatAccumulator("e5m4").mma(a, b) == 32).all()
    with pytest.raises(ValueError, match="rounds stochastically, which needs a key"):
        accumulator.mma(a, b)


@pytest.mark.parametrize(
    ("name", "expected"), [("fp16", INF), ("e4m3", 448), ("e4m3:nonfinite", NAN)]
)
def test_overflow_rule_applies_to_sum(name, expected):
    mma = jf.as_accumulator(name).mma
    assert_bits_equal(mma([[448.0]], [[1.0, 448.0]]), [[448, expected]])
