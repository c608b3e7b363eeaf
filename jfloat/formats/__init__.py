"""Number formats: a module for each family, the kernels that they share, and their names."""

from jfloat.formats.aether import AetherFormat
from jfloat.formats.base import Cast, Format, Overflow
from jfloat.formats.binary_float import FloatFormat, Specials
from jfloat.formats.integer import IntFormat
from jfloat.formats.registry import (
    DTYPES,
    E8M0,
    FP32,
    PRESETS,
    FormatLike,
    as_format,
    is_format_name,
)
from jfloat.formats.table import CodebookFormat, TableFormat
from jfloat.formats.table_search import look_up_codes
from jfloat.formats.ulp_rounding import UlpFormat
