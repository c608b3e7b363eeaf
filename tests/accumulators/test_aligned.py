"""The aligned adder of `TensorCore` and `AetherMAC`."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import jfloat as jf
from tests.accumulators.reference import (
    compute_matmul,
    create_aligned_dot,
    create_promoting_dot,
    sample_operands,
)
from tests.oracle import assert_bits_equal

RECORDINGS_DIRECTORY = Path(__file__).parents[3] / "shared/data/tensor-cores"
# An adder is the arguments of `create_aligned_dot`: product_count, fraction_bits, output_bits,
# min_exponent, and optionally exponent_step.
H100_FP8_ADDER, H100_16_BIT_ADDER = (32, 13, 13, -133), (16, 25, 23, -133)


@pytest.mark.skipif(not RECORDINGS_DIRECTORY.exists(), reason="needs results recorded on GPUs")
@pytest.mark.parametrize(
    "path", sorted(RECORDINGS_DIRECTORY.glob("*.npz")), ids=lambda path: path.stem
)
def test_tensor_core_matches_results_recorded_on_gpu(path):
    (gpu, format), recorded = path.stem.split("-"), np.load(path)
    mma = jax.vmap(functools.partial(jf.TensorCore(gpu).mma, formats=(format, format)))
    sums = mma(recorded["a"][:, None], recorded["b"][..., None], recorded["c"])
    assert_bits_equal(sums.ravel(), recorded["d"])


@pytest.mark.parametrize(
    ("name", "formats", "adder"),
    [
        ("h100", ("e4m3", "e5m2"), H100_FP8_ADDER),
        ("ada", ("e5m2", "e5m2"), (16, 13, 13, -132)),
        ("v100", ("fp16", "fp16"), (4, 23, 23, -132)),
        ("a100", ("bf16", "fp16"), (8, 24, 23, -132)),
        ("b200", ("tf32", "tf32"), (8, 25, 23, -133)),
        ("h100:fraction_bits10,products5", ("e4m3", "e4m3"), (5, 10, 13, -133)),
        ("core:products9,fraction_bits28,output_bits20", ("fp16", "e4m3"), (9, 28, 20, -133)),
        ("aether", ("af8", "af16"), (1, 14, 14, -126, 2)),
        ("aether:mantissa_bits3", ("af8", "af8"), (1, 1, 1, -126, 2)),
        ("aether:mantissa_bits24", ("af16", "af16"), (1, 22, 22, -126, 2)),
    ],
)
def test_long_sums_with_cancellation_match_reference(name, formats, adder):
    a, b = sample_operands(formats, 517, ((-10, 3), (-17, 3)))
    c = np.float32([0, 1 / 3, -1e5])
    expected = compute_matmul(create_aligned_dot(formats, *adder), a, b, c)
    assert_bits_equal(jf.as_accumulator(name).mma(a, b, c, formats), expected)


@pytest.mark.parametrize(
    ("name", "format", "adder"),
    [
        ("h100", "bf16", H100_16_BIT_ADDER),
        ("a100", "bf16", (8, 24, 23, -132)),
        ("aether", "af16", (1, 14, 14, -126, 2)),
    ],
)
def test_sums_match_reference_at_limits_of_float32(name, format, adder):
    formats = format, format
    for exponent_ranges, c in [
        (((-133, -124), (-12, 0)), np.float32(1e-41)),
        (((-75, -66), (-75, -66)), np.float32(0)),
        (((-130, 127), (-130, 0)), np.float32(1)),
        (((60, 63), (60, 64)), np.float32(-3e38)),
    ]:
        a, b = sample_operands(formats, 40, exponent_ranges)
        expected = compute_matmul(create_aligned_dot(formats, *adder), a, b, c)
        assert_bits_equal(jf.as_accumulator(name).mma(a, b, c, formats), expected)


def test_largest_significands_do_not_overflow_integer_sum():
    a = np.full((1, 16), 2 - 2.0**-10, np.float32)
    c, formats = np.float32([2 - 2.0**-23]), ("fp16", "fp16")
    expected = compute_matmul(create_aligned_dot(formats, *H100_16_BIT_ADDER), a, a.T, c)
    assert_bits_equal(jf.TensorCore("h100").mma(a, a.T, c, formats), expected)


def test_promotion_preserves_products_that_13_fraction_bits_truncate():
    """The products are 2^14 and 1024 ones. For 128 columns, the CPU backend changes its layout."""
    a, b = np.ones((1, 1025), np.float32), np.ones((1025, 128), np.float32)
    a[0, 0] = b[0] = 128
    assert (jf.TensorCore("h100").mma(a, b) == 16384).all()
    assert (jf.TensorCore("h100", promote_every=128).mma(a, b) == 16384 + 1025 - 128).all()


@pytest.mark.parametrize(
    ("format", "promote_every", "exponent_range", "adder"),
    [("e4m3", 48, (-9, 3), H100_FP8_ADDER), ("bf16", 16, (-70, -64), H100_16_BIT_ADDER)],
)
def test_promotion_matches_reference(format, promote_every, exponent_range, adder):
    formats, c = (format, format), np.float32([0, 1e-40, 0.1])
    a, b = sample_operands(formats, 300, (exponent_range, exponent_range))
    compute_dot = create_promoting_dot(create_aligned_dot(formats, *adder), promote_every)
    accumulator = jf.TensorCore("h100", promote_every=promote_every)
    assert_bits_equal(accumulator.mma(a, b, c, formats), compute_matmul(compute_dot, a, b, c))


@pytest.mark.parametrize(
    ("name", "formats", "message"),
    [
        ("b200", ("e4m3", "e4m3"), "b200 model needs both formats from one of its modes"),
        ("h100", ("e4m3", "bf16"), "h100 model needs both formats from one of its modes"),
        ("h100", ("nf4", "nf4"), "h100 model needs both formats from one of its modes"),
        ("core:products4,fraction_bits9,output_bits9", ("int8", "e4m3"), "two binary floats"),
        ("core:products4,fraction_bits9,output_bits9", ("fp32", "e4m3"), "24 significant bits"),
        ("aether", ("af8", "e5m2"), "needs two AetherFloat formats"),
    ],
)
def test_unsupported_format_pair_raises(name, formats, message):
    with pytest.raises(ValueError, match=f"{message}.*; got {formats[0]} and {formats[1]}"):
        jf.as_accumulator(name).mma(np.ones((1, 1)), np.ones((1, 1)), None, formats)
