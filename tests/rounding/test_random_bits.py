"""The hash and the LFSR. The statistical tests bound a z-score, and their keys are fixed."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from jfloat.rounding import Stochastic, as_seed, fold_in, generate_random_bits
from tests import oracle
from tests.oracle import TABLES, assert_bits_equal

SAMPLE_COUNT, BIT_COUNT = 2**18, 19
# One long row, rows that are too short to get a seed each, and rows that get one.
ROW_LENGTHS = [SAMPLE_COUNT, 8, 32, 128, 4096]

LFSR_KEY = jax.random.key(3)
LFSR_TAPS = 0x80200003


def create_seed(number):
    return as_seed(jax.random.key(number))


def generate_stream(seed, row_length):
    shape = (SAMPLE_COUNT // row_length, row_length)
    return np.asarray(generate_random_bits(Stochastic(), seed, shape)).ravel()


def compute_dependence_score(first, second):
    """Return the z-score of a chi-squared test that the top 4 bits of each are i.i.d. uniform."""
    shift = BIT_COUNT - 4
    counts = np.bincount((first >> shift & 15) * 16 + (second >> shift & 15), minlength=256)
    chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return abs(chi_squared - 255) / np.sqrt(2 * 255)


def test_hash_has_no_constant_bit_in_any_row():
    rows = np.asarray(generate_random_bits(Stochastic(22), create_seed(0), (2**14, 128)))
    assert (np.bitwise_or.reduce(rows ^ rows[:, :1], axis=1) == 2**22 - 1).all()


@pytest.mark.parametrize("row_length", ROW_LENGTHS)
def test_hash_bits_are_unbiased(row_length):
    stream = generate_stream(create_seed(row_length), row_length)
    for bit in range(BIT_COUNT):
        assert abs((stream >> bit & 1).mean() - 0.5) * 2 * np.sqrt(SAMPLE_COUNT) < 4.5


@pytest.mark.parametrize("row_length", ROW_LENGTHS)
def test_hash_elements_are_independent_at_each_lag(row_length):
    for number in range(3):
        stream = generate_stream(create_seed(number), row_length)
        for lag in (1, 2, 3, 16, 32, 128, 384, 1024, 4096, 65536):
            assert compute_dependence_score(stream[:-lag], stream[lag:]) < 5


@pytest.mark.parametrize("axis", [0, 1])
def test_hash_row_and_column_sums_have_variance_of_independent_samples(axis):
    centered = generate_stream(create_seed(0), 512).reshape(512, 512) / 2**BIT_COUNT - 0.5
    variance = (centered.sum(axis) ** 2).mean()
    assert abs(variance / (512 / 12) - 1) / np.sqrt(2 / 512) < 4.5


@pytest.mark.parametrize("row_length", [SAMPLE_COUNT, 128])
def test_hash_streams_of_consecutive_keys_and_fold_in_indices_are_independent(row_length):
    seeds = [create_seed(number) for number in range(3)]
    children = [fold_in(seeds[0], index) for index in range(2)]
    grandchildren = [fold_in(children[0], 1), fold_in(children[1], 0)]
    streams = [generate_stream(seed, row_length) for seed in seeds + children + grandchildren]
    for first, second in itertools.combinations(streams, 2):
        assert compute_dependence_score(first, second) < 5


def test_hash_of_fixed_elements_is_uniform_over_keys():
    generate_pair = lambda number: generate_random_bits(Stochastic(), create_seed(number), (2,))
    pairs = np.asarray(jax.vmap(generate_pair)(jnp.arange(SAMPLE_COUNT)))
    assert compute_dependence_score(*pairs.T) < 5


def clock_lfsr(state):
    return (state >> 1) ^ (LFSR_TAPS if state & 1 else 0)


def simulate_lfsr(count):
    """Return `count` states, 32 clocks apart. Only the initial state comes from jfloat."""
    state, states = int(jf.lfsr_states(LFSR_KEY, 3)[0]), []
    assert state != 0  # Zero is a fixed point.
    for _ in range(count):
        states.append(state)
        for _ in range(32):
            state = clock_lfsr(state)
    return states


@pytest.mark.parametrize("count", [1, 2, 17, 1024, 5003])
def test_lfsr_states_match_sequential_simulation(count):
    assert jf.lfsr_states(LFSR_KEY, count).tolist() == simulate_lfsr(count)


def test_lfsr_polynomial_has_maximal_period():
    """This checks `clock_lfsr`, which the previous test shows to be jfloat's register."""
    transition = np.array([[clock_lfsr(1 << j) >> i & 1 for j in range(32)] for i in range(32)])

    def is_identity_after(clock_count):
        power = np.eye(32, dtype=int)
        for bit in f"{clock_count:b}":
            power = power @ power @ np.linalg.matrix_power(transition, int(bit)) % 2
        return (power == np.eye(32)).all()

    period = 2**32 - 1
    assert is_identity_after(period)
    assert not any(is_identity_after(period // prime) for prime in (3, 5, 17, 257, 65537))


@pytest.mark.parametrize(("shape", "shared"), [((7, 30), 16), ((100,), 1), ((), 16), ((0, 3), 4)])
def test_lfsr_rounding_uses_upper_bits_of_one_state_per_shared_group(shape, shared):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    states = simulate_lfsr(x.size)
    expected = [
        oracle.round_scalar(TABLES["af8"], value, ("A", 8, states[index // shared] >> 24))
        for index, value in enumerate(x.ravel().tolist())
    ]
    rounded = jf.round(x, "af8", rounding=Stochastic(8, "A", shared, "lfsr"), key=LFSR_KEY)
    assert_bits_equal(rounded, np.reshape(expected, shape))


def test_lfsr_rounding_is_unbiased_and_uncorrelated_across_keys_and_elements():
    # 5 is the midpoint of the E2M1 values 4 and 6, so each rounding error is ±1.
    x, rounding = np.full(SAMPLE_COUNT, 5, np.float32), Stochastic(source="lfsr")
    first, second = (
        jf.round(x, "e2m1", rounding=rounding, key=jax.random.key(number)) - 5 for number in (0, 1)
    )
    for signs in (first, first * second, first[1:] * first[:-1]):
        assert (abs(signs) == 1).all()
        assert abs(signs.mean()) * np.sqrt(x.size) < 4
