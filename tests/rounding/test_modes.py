"""Stochastic rounding. The deterministic modes are tested for each format in `tests/cast`."""

import gfloat
import jax
import numpy as np
import pytest
from gfloat.formats import format_info_ocp_e5m2

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES, assert_bits_equal

KEY = jax.random.key(0)


def sample_inputs(table, count, rng):
    """Sample the whole range of `table`. Half of the inputs are multiples of 1/32 ulp."""
    index = rng.integers(0, len(table.magnitudes) - 2, count)
    index[: count // 4] %= 4  # A quarter are among the smallest magnitudes.
    lower, upper = np.array(table.magnitudes)[[index, index + 1]]
    fraction = np.where(rng.random(count) < 0.5, rng.integers(0, 32, count) / 32, rng.random(count))
    return ((lower + fraction * (upper - lower)) * rng.choice([-1, 1], count)).astype(np.float32)


def round_midpoints(key, shape=(4096,), rounding="stochastic"):
    """Round an array of fives to E2M1, which gives 4 or 6 with equal probability."""
    return np.asarray(jf.round(np.full(shape, 5, np.float32), "e2m1", rounding=rounding, key=key))


@pytest.mark.parametrize("bits", [1, 3, 19, 22])
@pytest.mark.parametrize("variant", ["A", "B", "C"])
@pytest.mark.parametrize(
    "name", ["e4m3", "e3m0", "bf16", "af8", "af16", "hif8", "e8m0", "e4m3_nosub"]
)
def test_variant_matches_oracle(name, variant, bits):
    table, rng = TABLES[name], np.random.default_rng(bits)
    x = np.append(
        sample_inputs(table, 1500, rng), oracle.generate_boundary_inputs(table, sample_count=20)
    )
    random_bits = rng.integers(0, 2**bits, x.size)
    expected = [
        oracle.round_scalar(table, value, (variant, bits, draw))
        for value, draw in zip(x.tolist(), random_bits.tolist(), strict=True)
    ]
    options = {"rounding": jf.Stochastic(bits, variant), "random_bits": random_bits}
    assert_bits_equal(jf.round(x, name, **options), expected, x)
    has_code = table.has_nan | np.isfinite(x)
    decoded = np.float32(table.values_by_code)[jf.encode(np.where(has_code, x, 1), name, **options)]
    assert_bits_equal(decoded[has_code], np.float32(expected)[has_code], x[has_code])


@pytest.mark.parametrize(
    ("name", "ulp"),
    [("e4m3", 0.25), ("e3m0", 2), ("af8", 0.5), ("bf16", 2**-6), ("hif8", 0.25), ("int4", 1)],
)
def test_mean_error_over_all_random_bits_equals_bias_of_variant(name, ulp):
    # The fractions have 6 bits, of which each variant must discard 3.
    x = np.float32(2 + ulp * np.arange(64) / 64)
    for variant, bias in {"A": -7 / 128, "B": 1 / 128, "C": 0}.items():
        options = {"rounding": jf.Stochastic(3, variant), "random_bits": np.arange(8)[:, None]}
        rounded = np.float64(jf.round(np.tile(x, (8, 1)), name, **options))
        assert (rounded - x).mean() == bias * ulp


@pytest.mark.parametrize(
    ("variant", "gfloat_mode"),
    [("A", "StochasticFastest"), ("B", "StochasticFast"), ("C", "Stochastic")],
)
def test_variant_matches_gfloat(variant, gfloat_mode):
    rng, mode = np.random.default_rng(0), gfloat.RoundMode[gfloat_mode]
    x, random_bits = sample_inputs(TABLES["e5m2"], 5000, rng), rng.integers(0, 8, 5000)
    expected = gfloat.round_ndarray(
        format_info_ocp_e5m2, x.astype(float), mode, srbits=random_bits, srnumbits=3
    )
    rounded = jf.round(x, "e5m2", rounding=jf.Stochastic(3, variant), random_bits=random_bits)
    np.testing.assert_array_equal(rounded, expected)


@pytest.mark.parametrize(
    ("name", "x", "inner", "outer"),
    [
        ("e2m1", 4.3, 4, 6),
        ("e4m3", -1.001, -1, -1.125),
        ("fp16", 2.0**-25, 0, 2.0**-24),
        ("af8", 3.9, 3.5, 4),
        ("af16", 2.0**-132, 0, 2.0**-130),
    ],
)
def test_probability_of_rounding_away_equals_fraction(name, x, inner, outer):
    count, x = 2**20, np.float32(x)
    rounded = np.asarray(jf.round(np.full(count, x), name, rounding="stochastic", key=KEY))
    assert set(np.unique(rounded).tolist()) == {inner, outer}
    fraction = (float(x) - inner) / (outer - inner)
    standard_error = np.sqrt(fraction * (1 - fraction) / count)
    assert abs((rounded == outer).mean() - fraction) < 4 * standard_error


def test_typed_and_raw_keys_agree_and_distinct_keys_are_independent():
    rounded = round_midpoints(KEY)
    np.testing.assert_array_equal(round_midpoints(jax.random.PRNGKey(0)), rounded)
    assert 0.45 < (round_midpoints(jax.random.key(1)) == rounded).mean() < 0.55


def test_encode_and_round_use_same_random_bits():
    codes = jf.encode(np.full(4096, 5, np.float32), "e2m1", rounding="stochastic", key=KEY)
    decoded = np.float32(TABLES["e2m1"].values_by_code)[codes]
    assert np.unique(decoded).tolist() == [4, 6]
    np.testing.assert_array_equal(decoded, round_midpoints(KEY))


def test_consecutive_elements_share_random_bits_across_rows():
    groups = round_midpoints(KEY, (4096, 24), jf.Stochastic(shared=16)).reshape(-1, 16)
    assert (groups == groups[:, :1]).all()
    assert 0.47 < (groups[1:, 0] == groups[:-1, 0]).mean() < 0.53


@pytest.mark.multi_device
def test_result_is_independent_of_sharding():
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    rounded = np.asarray(jf.round(sharded, "e2m1", rounding="stochastic", key=KEY))
    lower, upper = (oracle.round_array(TABLES["e2m1"], x, mode) for mode in ("down", "up"))
    assert ((rounded == lower) | (rounded == upper)).all()
    assert_bits_equal(rounded, jf.round(x, "e2m1", rounding="stochastic", key=KEY))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rounding": "stochastic"}, ValueError, "stochastic rounding needs a key"),
        ({"rounding": "stochastic", "key": 0}, TypeError, "one JAX random key, .* of int32"),
        (
            {"rounding": "stochastic", "key": jax.random.split(KEY)},
            TypeError,
            r"one JAX random key, .* with shape \(2,\)",
        ),
        ({"random_bits": 1}, ValueError, r"random_bits needs rounding=Stochastic\(bits=N\)"),
        (
            {"rounding": jf.Stochastic(2), "random_bits": 4},
            ValueError,
            "random_bits of 2 bits must be from 0 to 3; got 4",
        ),
    ],
)
def test_missing_or_invalid_key_or_random_bits_raises(options, error, message):
    with pytest.raises(error, match=message):
        jf.round(1.1, "e4m3", **options)
