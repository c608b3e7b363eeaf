"""Each accumulator's definition in rational arithmetic. It imports nothing from jfloat.

A *dot function* maps a list of (a, b) pairs and an addend to the addend plus the sum of each a * b.
"""

import functools
import math
from fractions import Fraction

import numpy as np

from tests import oracle

FLOAT32_MIN_EXPONENT = -126
# The exponent of each format's smallest normal number, and its precision.
FORMATS = {
    "e2m1": (0, 2),
    "e4m3": (-6, 4),
    "e5m2": (-14, 3),
    "af8": (-12, 3),
    "af16": (-124, 8),
    "fp16": (-14, 11),
    "bf16": (-126, 8),
    "tf32": (-126, 11),
    "fp32": (-126, 24),
}


def exp2(exponent):
    return Fraction(2) ** exponent


def compute_exponent(x, min_exponent, exponent_step=1):
    return max(oracle.floor_log2(abs(x)), min_exponent) // exponent_step * exponent_step


def truncate_to_ulp(x, ulp_exponent):
    return math.trunc(x / exp2(ulp_exponent)) * exp2(ulp_exponent)


def round_to_float32(x):
    """Round to nearest, with ties to even."""
    if x == 0:
        return 0.0
    ulp = exp2(compute_exponent(x, FLOAT32_MIN_EXPONENT) - 23)
    x = round(x / ulp) * ulp
    return float(x) if abs(x) < 2**128 else math.copysign(math.inf, x)


def compute_exact_dot(pairs, addend):
    """The dot function of `ExactAccumulator`."""
    return round_to_float32(addend + sum(a * b for a, b in pairs))


def create_aligned_dot(
    formats, product_count, fraction_bits, output_bits, min_exponent, exponent_step=1
):
    """Return a tensor core's dot function, or AetherFloat's for 1 product and a step of 2."""
    a_min_exponent, b_min_exponent = (FORMATS[name][0] for name in formats)
    find_exponent = functools.partial(compute_exponent, exponent_step=exponent_step)

    def compute_dot(pairs, addend):
        total = addend
        for start in range(0, len(pairs), product_count):
            chunk = [(a, b) for a, b in pairs[start : start + product_count] if a and b]
            exponents = [
                find_exponent(a, a_min_exponent) + find_exponent(b, b_min_exponent)
                for a, b in chunk
            ]
            if total:
                exponents.append(find_exponent(total, FLOAT32_MIN_EXPONENT))
            ulp_exponent = max([min_exponent, *exponents]) - fraction_bits
            terms = [total, *(a * b for a, b in chunk)]
            total = sum(truncate_to_ulp(term, ulp_exponent) for term in terms)
            if total:
                exponent = find_exponent(total, FLOAT32_MIN_EXPONENT)
                total = truncate_to_ulp(total, exponent - output_bits)
            if abs(total) >= 2**128:
                return math.copysign(math.inf, total)
        return total

    return compute_dot


def create_format_dot(sum_terms, table, mode="nearest_even"):
    """Return a dot function that rounds each addition to `table`, which may also be "fp32"."""

    def round_sum(x):
        if table == "fp32":
            return Fraction(round_to_float32(x))
        if isinstance(table, oracle.Codebook):
            return Fraction(table.round(x, mode))
        return Fraction(oracle.round_scalar(table, x, mode))

    return lambda pairs, addend: sum_terms([a * b for a, b in pairs], addend, round_sum)


def create_promoting_dot(compute_partial_dot, promote_every):
    """Return a dot function that adds the sum of each `promote_every` products to a float32."""

    def compute_dot(pairs, addend):
        total = addend
        for start in range(0, len(pairs), promote_every):
            partial_sum = compute_partial_dot(pairs[start : start + promote_every], 0)
            total = Fraction(round_to_float32(total + partial_sum))
        return total

    return compute_dot


def sum_sequentially(terms, addend, round_sum):
    total = addend
    for term in terms:
        total = round_sum(total + term)
    return total


def sum_in_chunks(terms, addend, round_sum, chunk_length):
    chunk_sums = [
        sum_sequentially(terms[start : start + chunk_length], 0, round_sum)
        for start in range(0, len(terms), chunk_length)
    ]
    return sum_sequentially(chunk_sums, addend, round_sum)


def sum_pairwise(terms, addend, round_sum):
    level = [round_sum(term) for term in terms]
    while len(level) > 1:
        level = [round_sum(sum(level[start : start + 2])) for start in range(0, len(level), 2)]
    return round_sum(addend + level[0])


def compute_matmul(compute_dot, a, b, c=None):
    """Return `a @ b + c` as float32, with the dot function `compute_dot` for each entry."""
    shape = len(a), b.shape[1]
    addends = np.broadcast_to(0 if c is None else c, shape)
    rows, columns = (
        [[Fraction(x) for x in vector] for vector in np.float64(matrix).tolist()]
        for matrix in (a, b.T)
    )
    sums = np.empty(shape, np.float32)
    for row, column in np.ndindex(shape):
        pairs = list(zip(rows[row], columns[column], strict=True))
        sums[row, column] = float(compute_dot(pairs, Fraction(addends[row, column].item())))
    return sums


def sample_values(rng, format, shape, low_exponent, high_exponent):
    """Sample values of `format` with exponents in an inclusive range. A tenth of them are zero."""
    min_exponent, precision = FORMATS[format]
    x = rng.uniform(1, 2, shape) * 2.0 ** rng.integers(low_exponent, high_exponent + 1, shape)
    exponent_step = 2 if format.startswith("af") else 1
    exponent = np.maximum(np.floor(np.log2(x)), min_exponent) // exponent_step * exponent_step
    ulp = 2.0 ** (exponent + exponent_step - precision)
    return np.float32(x // ulp * ulp * rng.choice([-1, 0, 1], shape, p=[0.45, 0.1, 0.45]))


def sample_operands(formats, product_count, exponent_ranges, seed=0):
    """Sample [4, K] and [K, 3] operands. In the first two rows, almost all products cancel."""
    rng, half = np.random.default_rng(seed), product_count // 2 - 1
    a = sample_values(rng, formats[0], (4, product_count), *exponent_ranges[0])
    b = sample_values(rng, formats[1], (product_count, 3), *exponent_ranges[1])
    permutation = rng.permutation(half)
    a[:2, half : 2 * half], b[half : 2 * half] = -a[:2, permutation], b[permutation]
    a[0, 2 * half :] = 0
    return a, b
