"""Comparisons with independent implementations: gfloat, pychop and en-dtypes."""

import sys

import gfloat
import numpy as np
import pytest
from gfloat import RoundMode
from gfloat.formats import format_info_p3109
from pychop.np.lightchop import LightChop_

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES, assert_bits_equal

GFLOAT_MODES = {
    "nearest_even": RoundMode.TiesToEven,
    "nearest_away": RoundMode.TiesToAway,
    "toward_zero": RoundMode.TowardZero,
    "up": RoundMode.TowardPositive,
    "down": RoundMode.TowardNegative,
    jf.Stochastic(3, "A"): RoundMode.StochasticFastest,
    jf.Stochastic(3, "B"): RoundMode.StochasticFast,
    jf.Stochastic(3, "C"): RoundMode.Stochastic,
}


def describe_p3109(bits, precision, suffix):
    """Return jfloat's name and gfloat's `FormatInfo` for a format of the IEEE P3109 draft."""
    signedness = {"s": gfloat.Signedness.Signed, "u": gfloat.Signedness.Unsigned}[suffix[0]]
    domain = {"e": gfloat.Domain.Extended, "f": gfloat.Domain.Finite}[suffix[1]]
    info = format_info_p3109(bits, precision, signedness, domain)
    return f"binary{bits}p{precision}{suffix}", info


def describe_fp4(name, precision, bias):
    """Return `name` and gfloat's `FormatInfo` for a 4-bit float without Inf or NaN."""
    options = {"has_nz": True, "num_high_nans": 0, "has_subnormals": True, "is_signed": True}
    domain = gfloat.Domain.Finite
    return name, gfloat.FormatInfo(
        name, 4, precision, bias=bias, domain=domain, is_twos_complement=False, **options
    )


@pytest.mark.parametrize("suffix", ["se", "sf", "ue", "uf"])
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_p3109_values_match_gfloat(bits, suffix):
    for precision in range(1, bits + 1):
        name, info = describe_p3109(bits, precision, suffix)
        assert_bits_equal(
            jf.as_format(name).values(), gfloat.decode_ndarray(info, np.arange(2**bits))
        )


@pytest.mark.parametrize("mode", GFLOAT_MODES, ids=str)
@pytest.mark.parametrize(
    ("name", "info"),
    [
        describe_p3109(8, 4, "se"),
        describe_p3109(8, 1, "se"),
        describe_p3109(4, 2, "sf"),
        describe_p3109(8, 1, "ue"),
        describe_p3109(6, 3, "uf"),
        describe_fp4("e3m0", 1, 3),
        describe_fp4("e1m2", 3, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rounding_matches_gfloat(name, info, mode):
    values = gfloat.decode_ndarray(info, np.arange(2**info.k))
    x = oracle.Codebook(
        [*np.unique(values[np.isfinite(values)]), 2 * info.max]
    ).generate_boundary_inputs(16)
    # gfloat does not round a negative input into an unsigned format's range.
    x = x[(x >= 0) | (info.is_signed & ~np.isnan(x))]
    draws = np.random.default_rng(0).integers(0, 8, x.size)
    saturate = info.num_nans == 0
    expected = [
        gfloat.round_float(info, value, GFLOAT_MODES[mode], saturate, draw, 3)
        for value, draw in zip(x.tolist(), draws.tolist(), strict=True)
    ]
    random_bits = None if isinstance(mode, str) else draws
    rounded = jf.round(x, name, rounding=mode, overflow="nonfinite", random_bits=random_bits)
    assert_bits_equal(rounded, expected, x)


@pytest.mark.parametrize(
    ("mode", "pychop_mode"),
    [
        ("nearest_even", 1),
        ("up", 2),
        ("down", 3),
        ("toward_zero", 4),
        ("nearest_away", 8),
        ("odd", 9),
    ],
)
@pytest.mark.parametrize(
    ("name", "widths"), [("e5m2", (5, 2)), ("fp16", (5, 10)), ("bf16", (8, 7))]
)
def test_rounding_matches_pychop_for_in_range_inputs(name, widths, mode, pychop_mode):
    x = oracle.generate_boundary_inputs(TABLES[name], sample_count=500).astype(float)
    x = x[(np.abs(x) <= TABLES[name].max) & (np.abs(x) >= TABLES[name].magnitudes[1])]
    if mode == "nearest_away":  # pychop differs on negative ties, and next to any tie.
        x = x[(x > 0) & (np.float32(x).view(np.int32) % 2 == 0)]
    if mode == "odd":  # pychop also changes a representable input that has an even code.
        x = x[~np.isin(np.abs(x), TABLES[name].magnitudes)]
    assert_bits_equal(
        jf.round(x, name, rounding=mode), LightChop_(*widths, rmode=pychop_mode)(x), x
    )


@pytest.mark.skipif(sys.platform != "linux", reason="en-dtypes is a dependency only on Linux")
@pytest.mark.filterwarnings("ignore:.*encountered in cast")
def test_hif8_matches_en_dtypes():
    import en_dtypes  # Not `importorskip`, so that a missing package fails on Linux.

    dtype = en_dtypes.hifloat8
    assert_bits_equal(jf.as_format("hif8").values(), np.arange(256, dtype=np.uint8).view(dtype))
    bit_patterns = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    x = np.append(oracle.generate_boundary_inputs(TABLES["hif8"]), bit_patterns.view(np.float32))
    assert_bits_equal(jf.round(x, "hif8"), x.astype(dtype), x)
    np.testing.assert_array_equal(jf.encode(x, "hif8"), x.astype(dtype).view(np.uint8))
