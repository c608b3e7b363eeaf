"""Rounding modes, and the random bits of stochastic rounding."""

from jfloat.rounding.modes import (
    MODES,
    Rounding,
    Stochastic,
    as_rounding,
    compute_threshold,
    get_rounding_name,
    is_directed,
    is_truncating,
    should_round_away,
)
from jfloat.rounding.random_bits import (
    Seed,
    as_seed,
    compute_lfsr_rows,
    fold_in,
    generate_random_bits,
    require_seed,
)
