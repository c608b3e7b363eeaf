from dataclasses import dataclass

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jfloat as jf
from tests import oracle
from tests.oracle import assert_bits_equal

CODEBOOKS = {
    "nf4": oracle.NF4_VALUES,
    "max_size": np.sort(np.float32([0, *np.random.default_rng(0).normal(size=255)])),
    "dense": np.float32([0, *(1 + np.arange(40) * 2.0**-22)]),
    "wide_range": np.float32([-3e15, -1, -2e-16, 0, 1e-9, 0.1, 7e14]),
}


def assert_matches_oracle(values, mode, dtype=np.float32):
    format, codebook = jf.CodebookFormat(values), oracle.Codebook(values)
    x = codebook.generate_boundary_inputs(dtype=dtype)
    expected = [codebook.round(value, mode) for value in x.tolist()]
    assert_bits_equal(jf.round(x, format, rounding=mode), expected, x)
    x = x[~np.isnan(x)]
    expected_codes = [codebook.encode(value, mode) for value in x.tolist()]
    assert jf.encode(x, format, rounding=mode, overflow="saturate").tolist() == expected_codes


def test_nf4_values_are_normalized_quantiles_of_normal_distribution():
    max_probability = (1 - 1 / 30 + 1 - 1 / 32) / 2
    negative, positive = (
        jax.scipy.stats.norm.ppf(np.linspace(0.5, max_probability, count)) for count in (8, 9)
    )
    quantiles = np.concatenate([-negative[:0:-1], positive]) / positive[-1]
    values = jf.decode(np.arange(16), "nf4")
    np.testing.assert_allclose(values, quantiles, atol=5e-7)
    assert_bits_equal(values, oracle.NF4_VALUES)


@pytest.mark.parametrize("mode", ["nearest", *oracle.DETERMINISTIC_MODES])
@pytest.mark.parametrize("name", CODEBOOKS)
def test_round_and_encode_match_oracle(name, mode):
    assert_matches_oracle(CODEBOOKS[name], mode)


@pytest.mark.parametrize("mode", ["nearest", "odd"])
@pytest.mark.parametrize("name", ["nf4", "max_size"])
def test_float64_input_is_rounded_once(name, mode):
    assert_matches_oracle(CODEBOOKS[name], mode, np.float64)


@given(
    st.lists(
        st.floats(width=32, allow_nan=False, allow_infinity=False),
        min_size=2,
        max_size=40,
        unique=True,
    ),
    st.sampled_from(["nearest", "up", "down"]),
)
def test_arbitrary_unsorted_codebook_matches_oracle(values, mode):
    with np.errstate(over="ignore"):
        assert_matches_oracle([value + 0.0 for value in values], mode)


@pytest.mark.parametrize(("variant", "bits"), [("A", 2), ("B", 2), ("C", 3), ("B", 22), ("C", 19)])
@pytest.mark.parametrize("name", [*CODEBOOKS, "no_zero"])
def test_stochastic_rounding_matches_oracle_at_every_threshold(name, variant, bits):
    values = CODEBOOKS.get(name, np.float32([1.3, -0.7]))
    format, codebook = jf.CodebookFormat(values), oracle.Codebook(values)
    boundary_inputs = codebook.generate_boundary_inputs(16)
    x = np.tile(boundary_inputs, 2)
    # Each input gets the two draws on either side of the threshold at which it rounds away.
    lower = np.clip(np.searchsorted(codebook.values, x) - 1, 0, len(values) - 2)
    fraction = np.nan_to_num(
        (x - np.take(codebook.values, lower)) / np.diff(codebook.values)[lower]
    )
    fraction = np.clip(np.where(x < 0, 1 - fraction, fraction), 0, 1)
    draws = np.ceil((1 - fraction) * 2**bits).astype(int) - np.repeat([0, 1], boundary_inputs.size)
    draws = np.clip(draws, 0, 2**bits - 1)
    expected = [
        codebook.round(value, (variant, bits, draw))
        for value, draw in zip(x.tolist(), draws.tolist(), strict=True)
    ]
    rounded = jf.round(x, format, rounding=jf.Stochastic(bits, variant), random_bits=draws)
    assert_bits_equal(rounded, expected, x)


def test_stochastic_rounding_uses_tail_of_float64_input():
    x, format = [1.25 - 1e-12, 1.25, -0.25 + 1e-12, -0.25], jf.CodebookFormat([-1, 0, 1, 2])
    rounded = jf.round(x, format, rounding=jf.Stochastic(2, "A"), random_bits=3)
    assert rounded.tolist() == [1, 2, 0, -1]


def test_unused_code_decodes_to_nan():
    assert_bits_equal(jf.decode([0, 1, 2, 3], jf.CodebookFormat([5, -1, 2])), [5, -1, 2, np.nan])


def test_temporary_memory_is_bounded_for_any_codebook_size():
    def measure_temporary_bytes(codebook_size):
        format = jf.CodebookFormat(np.arange(codebook_size))
        compiled = jax.jit(lambda x: jf.round(x, format)).lower(np.zeros(2**16, "f4")).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert max(map(measure_temporary_bytes, (16, 64, 256))) <= 4 * 4 * 2**16


@dataclass(frozen=True)
class CustomFormat(jf.TableFormat):
    entries: tuple
    name = "custom"

    def values(self):
        return np.array(self.entries)


class JaxComputedFormat(CustomFormat):
    def values(self):
        return jf.decode(np.arange(8), "e2m1")

    def boundary(self, lower, upper):
        return (self.values()[lower] * 3 + self.values()[upper]) / 4, upper


def test_subclass_can_call_jax_in_values_and_boundary_under_jit():
    rounded = jax.jit(lambda x: jf.round(x, JaxComputedFormat(())))(np.float32([4.4, 4.5]))
    assert rounded.tolist() == [4, 6]


class InvalidBoundaryFormat(CustomFormat):
    def boundary(self, lower, upper):
        return 99, lower


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.CodebookFormat([1, 2, 1 + 1e-12]), "got a duplicate of 1.0"),
        (lambda: jf.CodebookFormat([0.0, -0.0, 1]), "got a duplicate of -?0.0"),
        (lambda: jf.CodebookFormat([0, np.nan]), "finite in float32; got nan"),
        (lambda: jf.CodebookFormat([0, 1e39]), r"finite in float32; got 1e\+39"),
        (lambda: jf.CodebookFormat(range(257)), r"2 to 256 real numbers; .* shape \(257,\)"),
        (lambda: jf.CodebookFormat([1j, 2]), "real numbers; got complex128"),
        (
            lambda: jf.round(0, jf.CodebookFormat([-1, 1]), rounding="toward_zero"),
            "has no zero to round toward",
        ),
        (
            lambda: jf.round(0, jf.CodebookFormat([0, 2, 1]), rounding="odd"),
            "codes of alternating parity",
        ),
        (
            lambda: jf.round(0, CustomFormat((0, 0.1))),
            "custom must be a finite float32 or NaN; got 0.1",
        ),
        (
            lambda: jf.round(0, CustomFormat((0, 1, np.nan)), overflow="nonfinite"),
            "overflow must be 'auto' or 'saturate' for custom",
        ),
        (
            lambda: jf.round(0, InvalidBoundaryFormat((0, 1))),
            r"boundary\(0, 1\) of custom must lie between their values",
        ),
        (
            lambda: jf.round(
                0, CustomFormat((0, 2.0**60)), rounding=jf.Stochastic(1), random_bits=0
            ),
            r"nonzero table values from 2\^-56 to 2\^56",
        ),
    ],
)
def test_invalid_table_or_unsupported_option_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
