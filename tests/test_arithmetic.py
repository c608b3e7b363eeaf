"""Exact float32 arithmetic, compared with NumPy, which keeps subnormals, and with `Fraction`."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jfloat import arithmetic, backends
from tests.accumulators import reference
from tests.oracle import INF, NAN, assert_bits_equal

FLOAT32_MAX = np.finfo(np.float32).max


def sample_floats(seed, is_truncated):
    """Sample finite bit patterns. If truncated to 16 bits, their products include exact ties."""
    bits = np.random.default_rng(seed).integers(0, 0x7F80_0000, 2**18, dtype=np.uint32)
    bits[::2] |= 1 << 31
    bits[::5] &= 0x81FF_FFFF  # Subnormals and the three lowest binades.
    return (bits & np.uint32(0xFFFF_0000) if is_truncated else bits).view(np.float32)


@pytest.mark.parametrize("is_truncated", [False, True], ids=["full", "truncated"])
@pytest.mark.parametrize("operation", ["multiply", "divide"])
def test_operation_matches_ieee_754_except_that_overflow_saturates(operation, is_truncated):
    a = sample_floats(0, is_truncated)
    b = np.random.default_rng(2).permutation(sample_floats(1, is_truncated))
    a, b = a[b != 0], b[b != 0]
    with np.errstate(all="ignore"):
        expected = np.clip(getattr(np, operation)(a, b), -FLOAT32_MAX, FLOAT32_MAX)
    assert_bits_equal(getattr(arithmetic, operation)(a, b), expected, a)


def test_multiply_propagates_nonfinite_operands():
    a, b = np.float32([INF, -INF, NAN, 2, 0]), np.float32([2, 3, 1, NAN, NAN])
    assert_bits_equal(arithmetic.multiply(a, b), [INF, -INF, NAN, NAN, NAN])


def test_multiply_by_e8m0_is_exact_for_every_code():
    x = np.float32([0, -0.0, 0.5, -6, 448, 2**-16, 1.2345678, -INF, NAN])[:, None]
    scales = np.append(2.0 ** np.arange(-127, 128), NAN)
    expected = np.where(np.isinf(x), x * scales, np.clip(x * scales, -FLOAT32_MAX, FLOAT32_MAX))
    codes = np.arange(256, dtype=np.uint8)[None]
    assert_bits_equal(jax.jit(arithmetic.multiply_by_e8m0)(x, codes), expected)


@pytest.mark.parametrize("ulp_error", [-4, -1, 0, 2, 4])
def test_correct_quotient_recovers_nearest_from_inexact_estimate(ulp_error):
    rng = np.random.default_rng(0)
    b = rng.integers(2**23, 2**24, 2**16)
    a = rng.integers(b, 2 * b)
    nearest = (a * 2**24 + b) // (2 * b)
    quotient, remainder = arithmetic.correct_quotient(*jnp.int32([a, b, nearest + ulp_error]))
    np.testing.assert_array_equal([quotient, remainder], [nearest, a * 2**23 - nearest * b])


@pytest.mark.parametrize("shape", [(), (64, 1), (1, 32)])
def test_backend_divide_is_not_rewritten_as_multiplication_by_reciprocal(shape):
    rng, divide = np.random.default_rng(0), backends.divide
    a, b = rng.normal(size=(64, 32)).astype(np.float32), np.float32(rng.uniform(1, 2, shape))
    assert_bits_equal(jax.jit(lambda a, b: divide(divide(a, np.float32(6)), b))(a, b), a / 6 / b)
    divide_broadcast = jax.jit(lambda a, b: divide(jnp.broadcast_to(a, (64, 32)), b))
    assert_bits_equal(divide_broadcast(a[0], b), np.broadcast_to(a[0], (64, 32)) / b)


def test_fused_multiply_add_returns_exact_head_and_tail_rounded_to_odd():
    rng, shape = np.random.default_rng(0), (3, 1000)
    a = reference.sample_values(rng, "fp32", shape, -149, 100)
    b = reference.sample_values(rng, "fp32", shape, -30, 40)
    a[1, ::2], b[1, ::3] = 1 + 2.0**-23, 1 - 2.0**-24
    with np.errstate(all="ignore"):
        # An addend either cancels the product, or is up to 80 binades above or below it.
        cancelling = -a * b * np.float32([[1], [1 + 2.0**-23], [0]])
        factors = reference.sample_values(rng, "e2m1", shape, 0, 0)
        shifted = a * b * factors * 2.0 ** rng.integers(-80, 80, shape)
        c = np.nan_to_num(np.float32(np.where(rng.random(shape) < 0.5, cancelling, shifted)))
    heads, tails = jax.jit(arithmetic.fused_multiply_add)(a, b, c)
    columns = [array.ravel().tolist() for array in (a, b, c, heads, tails)]
    for lhs, rhs, addend, head, tail in zip(*columns, strict=True):
        exact = Fraction(lhs) * Fraction(rhs) + Fraction(addend)
        if abs(exact) >= 2**128:
            assert (head, tail) == (np.copysign(INF, float(exact)), 1)
        elif exact:
            ulp = reference.exp2(reference.compute_exponent(exact, -126) - 23)
            significand, remainder = divmod(abs(exact) / ulp * 2**24, 1)
            assert abs(head) == significand // 2**24 * ulp
            assert tail == significand % 2**24 | (remainder > 0)
            assert np.signbit(head) == (exact < 0)
        else:
            assert (head, tail) == (0, 0)
