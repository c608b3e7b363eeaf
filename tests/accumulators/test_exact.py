import numpy as np
import pytest

import jfloat as jf
from tests.accumulators.reference import (
    compute_exact_dot,
    compute_matmul,
    round_to_float32,
    sample_operands,
)
from tests.oracle import assert_bits_equal

FP8_PAIR, FP32_PAIR = ("e4m3", "e5m2"), ("fp32", "fp32")


def assert_matches_reference(a, b, c, formats):
    expected = compute_matmul(compute_exact_dot, a, b, c)
    assert_bits_equal(jf.ExactAccumulator().mma(a, b, c, formats), expected)


@pytest.mark.parametrize("c", [None, np.float32([0, 1 / 3, -300])], ids=["no_addend", "addend"])
def test_sums_of_fp8_products_match_reference(c):
    a, b = sample_operands(FP8_PAIR, 173, ((-9, 3), (-16, 4)))
    assert_matches_reference(a, b, c, FP8_PAIR)


def test_sums_of_subnormals_match_reference():
    a, b = sample_operands(FP32_PAIR, 64, ((-149, -120), (-12, 0)))
    assert_matches_reference(a, b, np.float32(3e-45), FP32_PAIR)


def test_sums_with_cancellation_match_reference_over_float32_range():
    for seed, exponent_range in enumerate([(-149, 63), (-75, -60), (0, 0), (55, 63)]):
        a, b = sample_operands(FP32_PAIR, 700, (exponent_range, exponent_range), seed)
        for c in np.float32([[0, 1e-45, 3e38], [0, 0, 0]]):
            assert_matches_reference(a, b, c, FP32_PAIR)


def test_smallest_product_breaks_tie():
    a = np.float32([[1, 2.0**-24, x] for x in (0, 2.0**-140, -(2.0**-140))])
    b = np.float32([[1, -1], [1, -1], [2.0**-140, -(2.0**-140)]])
    expected = np.float32([1, 1 + 2.0**-23, 1])[:, None] * [1, -1]
    assert_bits_equal(jf.ExactAccumulator().mma(a, b, None, FP32_PAIR), expected)


def test_carries_propagate_in_long_sum_of_largest_significands():
    product_count, significand = 70_000, 2**24 - 1
    a = np.full((1, product_count), significand, np.float32)
    expected = round_to_float32(product_count * significand**2)
    assert_bits_equal(jf.ExactAccumulator().mma(a, a.T, None, FP32_PAIR), [[expected]])
