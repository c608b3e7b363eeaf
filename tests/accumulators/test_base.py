"""The contract of `Accumulator.mma`, which every accumulator implements."""

import jax
import numpy as np
import pytest

import jfloat as jf
from tests.oracle import INF, NAN, assert_bits_equal

ACCUMULATORS_AND_FORMATS = [
    ("h100", "e5m2"),
    ("a100:promote16", "bf16"),
    ("aether", "af8"),
    ("exact", "fp32"),
    ("fp16:chunk4", "e5m2"),
    ("bf16:pairwise", "fp32"),
]


@pytest.mark.parametrize(("name", "format"), ACCUMULATORS_AND_FORMATS)
def test_inf_and_nan_propagate_as_in_ieee_754(name, format):
    a = np.float32([[INF, 1], [INF, -INF], [NAN, 0], [2.0**-12, 1], [0, -0.0]])
    b, c = np.float32([[2.0**-12, 0, -2, 1], [1, 1, 1, -INF]]), np.float32([0, 0, INF, 0])
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1) + c
    actual = np.asarray(jf.as_accumulator(name).mma(a, b, c, (format, format)))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(("name", "format"), ACCUMULATORS_AND_FORMATS)
def test_program_size_is_constant_and_products_are_not_materialized(name, format):
    mma = jax.jit(lambda a, b: jf.as_accumulator(name).mma(a, b, None, (format, format)))

    def lower_mma(product_count):
        shapes = (256, product_count), (product_count, 256)
        return mma.lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))

    short, long = lower_mma(1024), lower_mma(16384)
    assert len(short.as_text().splitlines()) == len(long.as_text().splitlines())
    # An [M, N, K] array of products would take 128 times `operand_bytes`.
    operand_bytes = 2 * 4 * 256 * 16384
    assert long.compile().memory_analysis().temp_size_in_bytes < 8 * operand_bytes


def test_operands_are_rounded_once_and_empty_sum_equals_addend():
    mma = jf.TensorCore("h100").mma
    assert mma([[-431.99999999999994]], [[1.0]]) == -416
    assert_bits_equal(mma(np.ones((2, 0)), np.ones((0, 3)), 0.1), np.full((2, 3), 0.1))
    assert mma(np.ones((0, 2)), np.ones((2, 3))).shape == (0, 3)


def test_invalid_argument_or_differentiation_raises():
    mma, x = jf.TensorCore("h100").mma, np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match=r"a and b must have shapes \[M, K\] and \[K, N\]"):
        mma(x, x[:1])
    with pytest.raises(ValueError, match=r"c must broadcast to \(2, 2\); got shape \(3,\)"):
        mma(x, x, np.ones(3))
    with pytest.raises(TypeError, match=r"formats must be a pair .*; got 'e4m3'"):
        mma(x, x, None, "e4m3")
    with pytest.raises(TypeError, match="mma has no derivative"):
        jax.grad(lambda x: mma(x, x).sum())(x)
