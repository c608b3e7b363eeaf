"""The formats' definitions, implemented in exact arithmetic. It imports nothing from jfloat.

Every value of a format is a Python float, and floats and `Fraction`s compare exactly.
"""

import bisect
import functools
import itertools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

INF, NAN = math.inf, math.nan
DETERMINISTIC_MODES = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "odd")


@dataclass(frozen=True)
class FloatTable:
    """The values and codes of a sign-and-magnitude float."""

    values_by_code: list
    magnitudes: list
    """The finite magnitudes in ascending order, and the next one under an unbounded exponent."""
    codes: list
    """The canonical code of each magnitude."""
    has_negative_zero: bool = True
    signed: bool = True
    smallest_normal: float = NAN

    @property
    def max(self):
        return self.magnitudes[-2]

    @functools.cached_property
    def has_inf(self):
        return INF in self.values_by_code

    @functools.cached_property
    def has_nan(self):
        return any(map(math.isnan, self.values_by_code))


@functools.cache
def create_binary_table(
    exponent_bits, mantissa_bits, bias, specials, signed=True, subnormals=True, zero=True
):
    """Return the table of a binary float. `specials` is a name or (nans, inf, negative_zero)."""

    def decode_magnitude(code):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        fraction = mantissa / 2**mantissa_bits
        if exponent or not zero:
            return 2.0 ** (exponent - bias) * (1 + fraction)
        return 2.0 ** (1 - bias) * fraction if subnormals else 0.0

    named_specials = {
        "ieee": (2**mantissa_bits - 1, True, True),
        "fn": (1, False, True),
        "fnuz": (0, False, False),
        "none": (0, False, True),
    }
    nan_count, has_inf, has_negative_zero = named_specials.get(specials, specials)
    magnitude_count = 2 ** (exponent_bits + mantissa_bits)
    finite_count = magnitude_count - nan_count - has_inf
    codes = [code for code in range(finite_count + 1) if code == 0 or decode_magnitude(code) > 0]
    positive = [*map(decode_magnitude, range(finite_count))] + [INF] * has_inf + [NAN] * nan_count
    values_by_code = positive + [-value for value in positive] * signed
    if not has_negative_zero:
        values_by_code[magnitude_count] = NAN
    return FloatTable(
        values_by_code,
        [decode_magnitude(code) for code in codes],
        codes,
        has_negative_zero=has_negative_zero and signed,
        signed=signed,
        smallest_normal=2.0 ** (zero - bias),
    )


def create_hif8_table():
    """Return HiFloat8's table. In each range of |exponent|, positive exponents have lower codes."""
    positive = [0.0] + [2.0**exponent for exponent in range(-22, -15)]
    positive += [1 + mantissa / 8 for mantissa in range(8)]
    for low, high, mantissa_count in ((1, 1, 8), (2, 3, 8), (4, 7, 4), (8, 15, 2)):
        positive += [
            2.0 ** (sign * exponent) * (1 + mantissa / mantissa_count)
            for sign in (1, -1)
            for exponent in range(low, high + 1)
            for mantissa in range(mantissa_count)
        ]
    codes = sorted(range(128), key=positive.__getitem__)
    magnitudes = [positive[code] for code in codes]
    positive[codes[-1]] = INF
    values_by_code = [*positive, NAN, *(-value for value in positive[1:])]
    return FloatTable(values_by_code, magnitudes, codes, has_negative_zero=False)


@functools.cache
def create_aether_table(exponent_bits, mantissa_bits, bias):
    """Return the table of an AetherFloat, whose exponent has base 4."""

    def decode_magnitude(code):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        return mantissa * 2.0 ** -(mantissa_bits - 2) * 4.0 ** (max(exponent, 1) - bias)

    def is_canonical(code):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        return (exponent > 0) == (mantissa >> (mantissa_bits - 2) > 0)

    inf_code = (2**exponent_bits - 1) * 2**mantissa_bits
    codes = [*filter(is_canonical, range(inf_code)), inf_code + 2 ** (mantissa_bits - 2)]
    positive = [*map(decode_magnitude, range(inf_code)), INF] + [NAN] * (2**mantissa_bits - 1)
    values_by_code = positive + [-value for value in reversed(positive)]
    magnitudes = [decode_magnitude(code) for code in codes]
    return FloatTable(values_by_code, magnitudes, codes, smallest_normal=4.0 ** (1 - bias))


TABLES = {
    "e4m3": create_binary_table(4, 3, 7, "fn"),
    "e5m2": create_binary_table(5, 2, 15, "ieee"),
    "e3m2": create_binary_table(3, 2, 3, "none"),
    "e2m3": create_binary_table(2, 3, 1, "none"),
    "e2m1": create_binary_table(2, 1, 1, "none"),
    "e3m0": create_binary_table(3, 0, 3, "none"),
    "e1m2": create_binary_table(1, 2, 0, "none"),
    "e0m3": create_binary_table(0, 3, 0, "none"),
    "bf16": create_binary_table(8, 7, 127, "ieee"),
    "fp16": create_binary_table(5, 10, 15, "ieee"),
    "af8": create_aether_table(4, 3, 7),
    "af16": create_aether_table(7, 8, 63),
    "hif8": create_hif8_table(),
    "e8m0": create_binary_table(8, 0, 127, "fn", signed=False, zero=False),
    "binary8p4se": create_binary_table(4, 3, 8, (0, 1, 0)),
    "binary4p2ue": create_binary_table(3, 1, 4, (1, 1, 1), signed=False),
    "e4m3_nosub": create_binary_table(4, 3, 7, "fn", subnormals=False),
}


def _should_round_away(mode, fraction, is_inner_odd, is_negative):
    """Return whether a number `fraction` of an ulp beyond its inner neighbour rounds outward."""
    if isinstance(mode, tuple):
        variant, bit_count, random_bits = mode
        level_count = 2**bit_count
        if variant == "B":
            return math.floor(fraction * 2 * level_count) + 2 * random_bits + 1 >= 2 * level_count
        to_integer = math.floor if variant == "A" else round
        return to_integer(fraction * level_count) + random_bits >= level_count
    decisions = {
        "nearest_even": 2 * fraction > 1 or (2 * fraction == 1 and is_inner_odd),
        "nearest_away": 2 * fraction >= 1,
        "toward_zero": False,
        "up": not is_negative,
        "down": is_negative,
        "odd": not is_inner_odd,
    }
    return fraction > 0 and decisions[mode]


def round_scalar(table, x, mode="nearest_even", overflow="auto"):
    """Round the number `x` to a value of `table`.

    Args:
        mode: a deterministic mode's name, or (variant, bit_count, random_bits).
        overflow: a rule of `jfloat.round`, or "quantizer", which clamps only finite inputs.
    """
    if x != x:
        return NAN
    is_negative = x < 0 or (x == 0 and math.copysign(1, x) < 0)
    magnitudes = table.magnitudes
    if not table.signed and x <= 0 and magnitudes[0] > 0:
        return NAN
    if not table.signed and x < 0:
        # A negative input gives 0 where a positive overflow is clamped, and otherwise NaN.
        truncates = x > -INF and mode in ("toward_zero", "up")
        positive_overflow = round_scalar(table, 2**200 if x > -INF else INF, "up", overflow)
        return 0.0 if truncates or positive_overflow < INF else NAN
    index = max(bisect.bisect_right(magnitudes, abs(x)) - 1, 0)
    if index + 1 < len(magnitudes) and abs(x) >= magnitudes[0]:
        lower, upper = map(Fraction, magnitudes[index : index + 2])
        fraction = (Fraction(abs(x)) - lower) / (upper - lower)
        index += _should_round_away(mode, fraction, table.codes[index] % 2 == 1, is_negative)
    result = magnitudes[index]
    if result > table.max:
        truncates = mode in ("toward_zero", "up" if is_negative else "down")
        if overflow == "saturate" or (abs(x) != INF and (truncates or overflow == "quantizer")):
            result = table.max
        elif table.has_inf:
            result = INF
        elif overflow == "nonfinite":
            result = NAN if table.has_nan else table.max
        else:
            result = NAN if abs(x) == INF else table.max
    return -result if is_negative and (result != 0 or table.has_negative_zero) else result


def round_array(table, x, mode="nearest_even", overflow="auto"):
    """Round each element of `x` to a value of `table`, and return a float32 array."""
    x = np.asarray(x)
    rounded = [round_scalar(table, value, mode, overflow) for value in x.ravel().tolist()]
    return np.array(rounded, np.float32).reshape(x.shape)


class Codebook:
    """An arbitrary value for each code, in a format that clamps finite inputs to its range."""

    def __init__(self, values_by_code):
        self.values_by_code = [float(value) for value in values_by_code]
        codes = [code for code, value in enumerate(self.values_by_code) if not math.isnan(value)]
        self.codes = sorted(codes, key=self.values_by_code.__getitem__)
        self.values = [self.values_by_code[code] for code in self.codes]

    def encode(self, x, mode):
        """Return the code of `x`, or that of max for NaN. "nearest" gives a tie the lower code."""
        if math.isnan(x):
            return self.codes[-1]
        x = min(max(x, self.values[0]), self.values[-1])
        index = bisect.bisect_left(self.values, x)
        if self.values[index] == x:
            return self.codes[index]
        inner, outer = self.codes[index - 1 : index + 1][:: -1 if x < 0 else 1]
        start, end = Fraction(self.values_by_code[inner]), Fraction(self.values_by_code[outer])
        fraction = (Fraction(x) - start) / (end - start)
        if mode == "nearest":
            return min((fraction, inner), (1 - fraction, outer))[1]
        return outer if _should_round_away(mode, fraction, inner % 2 == 1, x < 0) else inner

    def round(self, x, mode, overflow="auto"):
        if x != x or (abs(x) == INF and overflow == "auto"):
            return NAN
        return self.values_by_code[self.encode(x, mode)]

    def generate_boundary_inputs(self, subinterval_count=2, dtype=np.float32):
        """Return equally spaced points in each interval, extreme inputs, and their neighbours."""
        points = np.linspace(self.values[:-1], self.values[1:], subinterval_count + 1).ravel()
        extremes = np.array([0, 1e-45, 1e-38, 1e-30, 3e38, INF, NAN])
        points = np.concatenate([points, extremes, -extremes]).astype(dtype)
        neighbours = [np.nextafter(points, dtype(direction)) for direction in (-INF, INF)]
        return np.concatenate([points, *neighbours])


def generate_boundary_inputs(table, sample_count=None, dtype=np.float32):
    """Return the values, the midpoints and float32's extremes, with neighbours, in both signs.

    Args:
        sample_count: if given, the number of lowest, of highest, and of random points to keep.
    """
    magnitudes = np.array(table.magnitudes)
    points = np.sort(np.concatenate([magnitudes, (magnitudes[:-1] + magnitudes[1:]) / 2]))
    if sample_count is not None and len(points) > 3 * sample_count:
        random_points = np.random.default_rng(0).choice(points, sample_count)
        points = np.concatenate([points[:sample_count], random_points, points[-sample_count:]])
    info = np.finfo(np.float32)
    extremes = [info.smallest_subnormal, info.tiny, info.max, 3 * table.max, INF, NAN]
    with np.errstate(over="ignore"):
        points = np.concatenate([points, extremes]).astype(dtype)
        neighbours = [np.nextafter(points, dtype(direction)) for direction in (0, INF)]
    points = np.concatenate([points, *neighbours])
    return np.concatenate([points, -points])


def create_integer_codebook(bits, signed=True):
    """Return the integers of `bits` bits by code, in two's complement if `signed`."""
    return Codebook([code - 2**bits * (signed and code >> (bits - 1)) for code in range(2**bits)])


# The codebook of QLoRA and bitsandbytes.
NF4_VALUES = np.float32(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ]
)


def floor_log2(x):
    x = Fraction(x)
    estimate = x.numerator.bit_length() - x.denominator.bit_length()
    return estimate - (Fraction(2) ** estimate > x)


def _ceil_log2(x):
    return -floor_log2(1 / Fraction(x))


def compute_mx_scale(table, amax, rule):
    """Return the E8M0 scale that `rule` gives a block of `table`'s elements, as a `Fraction`."""
    if amax == 0:
        return Fraction(2) ** -127
    emax = floor_log2(table.max)
    if rule == "even":
        ulp = (table.max - table.magnitudes[-3]) * 2.0 ** (floor_log2(amax) - emax)
        amax = round(Fraction(amax) / Fraction(ulp)) * Fraction(ulp)
    exponent = {
        "floor": floor_log2(amax) - emax,
        "even": floor_log2(amax) - emax,
        "ceil": _ceil_log2(amax) - emax,
        "rceil": _ceil_log2(Fraction(amax) / Fraction(table.max)),
    }[rule]
    return Fraction(2) ** min(max(exponent, -127), 127)


def fake_quantize_mx(table, x, axis=-1, rule="floor", size=32, mode="nearest_even"):
    """Return the float64 values of `x` under OCP MX, in blocks of `size` along `axis`."""
    rows = np.moveaxis(np.asarray(x, np.float64), axis, -1).copy()
    for row_index in np.ndindex(rows.shape[:-1]):
        for start in range(0, rows.shape[-1], size):
            block = rows[row_index][start : start + size]
            if not np.isfinite(block).all():
                block[:] = NAN
                continue
            scale = float(compute_mx_scale(table, float(np.abs(block).max()), rule))
            block[:] = round_array(table, block / scale, mode, "saturate").astype(float) * scale
    return np.moveaxis(rows, -1, axis)


def quantize_per_tensor(table, x, mode="nearest_even"):
    """Return the elements and the tensor scale of `x`, in NumPy's float32 arithmetic."""
    x = np.asarray(x, np.float32)
    amax = np.abs(x).max()
    scale = amax / np.float32(table.max) if amax else np.float32(1)
    return round_array(table, x / scale, mode, "saturate"), scale


def iterate_tiles(shape, tile_lengths):
    """Yield the index of each tile. `tile_lengths` maps an axis to a length, by default 1."""
    slices_by_axis = []
    for axis, length in enumerate(shape):
        step = tile_lengths.get(axis, 1)
        slices_by_axis.append([slice(start, start + step) for start in range(0, length, step)])
    yield from itertools.product(*slices_by_axis)


def fake_quantize_tiles(
    table,
    x,
    tile_lengths,
    scale_table=None,
    rule="nearest",
    tensor_scale=False,
    reciprocal=False,
    min_amax=0,
):
    """Return the values of `x` with a scale for each tile, in NumPy's float32 arithmetic.

    The scales are rounded to `scale_table`, or are float32 if it is `None`. The arguments after it
    correspond to those of `jfloat.Blocks`.
    """
    x, max_element, one = np.asarray(x, np.float32), np.float32(table.max), np.float32(1)
    outer_scale = np.abs(x).max() / np.float32(table.max * scale_table.max) if tensor_scale else one
    values = np.empty_like(x)
    for tile in iterate_tiles(x.shape, tile_lengths):
        amax = max(np.abs(x[tile]).max(), np.float32(min_amax))
        if rule in ("nearest", "rceil"):
            scale = amax / max_element / outer_scale
        else:
            scale = np.float32(compute_mx_scale(table, float(amax / outer_scale), rule))
        if scale_table is not None:
            scale = _round_scale(scale_table, scale, "up" if rule == "rceil" else "nearest_even")
        elif amax == 0:
            scale = one
        if reciprocal:
            quotients = x[tile] * (one / outer_scale / scale)
        else:
            quotients = x[tile] / (scale * outer_scale)
        values[tile] = round_array(table, quotients, overflow="saturate") * (scale * outer_scale)
    return values


def _round_scale(table, scale, mode):
    """Clamp and round `scale`. It is never zero, nor subnormal in a format of up to 8 bits."""
    minimum = table.smallest_normal if len(table.values_by_code) <= 256 else table.magnitudes[1]
    return np.float32(round_scalar(table, min(max(float(scale), minimum), table.max), mode))


def quantize_nf4(values, x):
    """Return the codes and amaxes that bitsandbytes defines, with each row of `x` as one block."""
    x, values = np.asarray(x, np.float32), np.asarray(values, np.float32)
    amax = np.abs(x).max(-1, keepdims=True)
    normalized = x * (np.float32(1) / np.maximum(amax, np.float32(1e-38)))
    return ((values[:-1] + values[1:]) / 2 < normalized[..., None]).sum(-1), amax


def pack_codes(codes, bits):
    """Return the bytes of a row of codes, with the first code in the lowest bits."""
    stream = sum(int(code) << (index * bits) for index, code in enumerate(codes))
    return list(stream.to_bytes(math.ceil(len(codes) * bits / 8), "little"))


def assert_bits_equal(actual, expected, inputs=None):
    """Assert equal float32 bits, including the sign of zero. Any two NaNs are equal."""
    actual, expected = (np.asarray(array).astype(np.float32) for array in (actual, expected))
    assert actual.shape == expected.shape
    are_both_nan = np.isnan(actual) & np.isnan(expected)
    is_mismatch = (actual.view(np.int32) != expected.view(np.int32)) & ~are_both_nan
    examples = {
        name: np.asarray(array)[is_mismatch][:5].tolist()
        for name, array in {"inputs": inputs, "actual": actual, "expected": expected}.items()
        if array is not None
    }
    assert not is_mismatch.any(), f"{is_mismatch.sum()} elements differ, starting with {examples}"
