"""Casts between arrays and a format's values or codes. No scale is involved."""

from jfloat.cast.casts import (
    OVERFLOW_RULES,
    apply_straight_through,
    decode,
    encode,
    lfsr_states,
    resolve_overflow,
    round,
    round_to_float32,
)
from jfloat.cast.dtypes import (
    DTYPES_WITHOUT_JAX_ARRAYS,
    ExactInput,
    as_exact_input,
    find_dtype,
    split_head_and_tail,
    view_as,
    view_codes,
)
