"""The portable implementations, which a CPU otherwise never runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfloat as jf
from jfloat.backends import cpu, gpu, xla
from tests.release.cases import CASES, compute_digest, generate_values
from tests.release.test_bits import DIGESTS


@pytest.fixture(scope="module")
def portable_backend():
    """Compile for this host what a platform without overrides gets."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax, "platform_dependent", lambda default, **overrides: default())
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    "name",
    [
        *(f"quantizer {name} axis 1" for name in ("mxfp4", "nvfp4", "nf4", "e4m3")),
        *("operands int8:channel", "operands fp8_blockwise", "optimizer mxfp8"),
    ],
)
def test_portable_backend_gives_released_bits(portable_backend, name):
    assert compute_digest(CASES[name]()) == DIGESTS[name]


@pytest.mark.parametrize(
    ("group_count", "stride", "input_dilation"), [(1, 1, 1), (2, 2, 1), (1, 1, 2)]
)
def test_portable_convolution_matches_lax(portable_backend, group_count, stride, input_dilation):
    def convolve(kernel, x):
        return lax.conv_general_dilated(
            *(x, kernel, (stride, stride), ((1, 1), (2, 0)), (input_dilation, 1), (1, 1)),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=group_count,
            precision="highest",
        )

    def compute_all(function, kernel, x):
        y, vjp = jax.vjp(function, kernel, x)
        return y, *vjp(jnp.sign(y))

    # Small integers are exact in bfloat16, and so are their sums in float32.
    rng = np.random.default_rng(0)
    kernel = rng.integers(-8, 8, (3, 3, 4 // group_count, 6)).astype(np.float32)
    x = rng.integers(-8, 8, (2, 7, 5, 4)).astype(np.float32)
    actual, expected = (
        jax.jit(compute_all, static_argnums=0)(function, kernel, x)
        for function in (jf.transform(convolve, "bf16"), convolve)
    )
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert np.any(expected_array)
        np.testing.assert_array_equal(actual_array, expected_array)


def test_portable_accumulator_loop_sums_in_order(portable_backend):
    # In bfloat16, 256 + 1 rounds to 256, so only the ones that come before 256 are counted.
    a = np.float32([[1, 1, 1, 1, 256, 1, 1], [256, 1, 1, 1, 1, 1, 1]])
    sums = jf.FormatAccumulator("bf16").mma(a, np.ones((7, 1)))
    assert sums.tolist() == [[260], [256]]


@pytest.mark.parametrize("backend", [xla, cpu], ids=["xla", "cpu"])
def test_map_rows_applies_function_to_each_row(backend):
    x = generate_values(0, (5, 9))
    np.testing.assert_array_equal(backend.map_rows(jnp.argmax, x), x.argmax(1))


@pytest.mark.parametrize("backend", [xla, cpu], ids=["xla", "cpu"])
def test_statistics_kernels_match_numpy(backend):
    rng = np.random.default_rng(0)
    indices, errors = rng.integers(0, 4, (30, 50), np.int32), generate_values(0, (30, 50))
    counts = np.bincount(indices.ravel(), minlength=6)
    np.testing.assert_array_equal(backend.count_occurrences(jnp.asarray(indices), 6), counts)
    expected = [np.sum(errors.astype(float) ** 2), *counts[1:4]]
    np.testing.assert_allclose(jax.jit(backend.sum_errors)(errors, indices), expected, rtol=1e-5)


def test_gpu_multiplication_saturates_and_keeps_nonfinite_values():
    largest = np.finfo(np.float32).max
    a = np.float32([1.5, -3e38, 3e38, np.inf, np.nan, -0.0, 2.0**-120])
    b = np.float32([3.0, 2.0, -3e38, -2.0, 1.0, 5.0, 3.0])
    exponents = np.int32([0, 0, 1, 0, 0, 0, 149])
    expected = np.float32([4.5, -largest, -largest, -np.inf, np.nan, -0.0, 3 * 2.0**29])
    actual = np.asarray(jax.jit(gpu.multiply_exactly)(a, b, exponents))
    np.testing.assert_array_equal(actual, expected)
    assert np.signbit(actual[5])
