"""Scaled tensors. A quantizer is a format, a scaling and a rounding."""

from jfloat.quantization.api import fake_quantize, normalize_axis, pack_scaled_array, quantize
from jfloat.quantization.arrays import QuantizedArray, check_fields, get_tiling, is_quantized
from jfloat.quantization.calibration import calibrate
from jfloat.quantization.name_syntax import (
    abbreviate_name,
    get_format_name,
    is_format_name,
    parse_format_name,
)
from jfloat.quantization.overflow import (
    OverflowPolicy,
    can_kernel_detect_overflow,
    replace_overflow_with_inf,
)
from jfloat.quantization.pipeline import (
    Output,
    compute_amax,
    compute_quantized_values,
    compute_scales,
    compute_tensor_amax,
    get_calibrated_amax,
    run_pipeline,
    split_into_tiles,
)
from jfloat.quantization.quantizer import PRESETS, Quantizer
from jfloat.quantization.registry import (
    QuantizerLike,
    as_quantizer,
    is_quantizer_name,
    override_rounding,
)
from jfloat.quantization.scale_rules import RangePolicy, round_down_to_power_of_two
from jfloat.quantization.scaling import Blocks, Delayed, PerChannel, PerTensor
from jfloat.quantization.statistics import (
    HISTOGRAM_EXPONENTS,
    STATISTICS_LENGTH,
    ErrorStats,
    OperandStatistics,
    add_quantization_errors,
    compare_with_quantized,
    measure_tensor,
    merge_statistics,
)
from jfloat.quantization.unpacking import decode_scales, dequantize, unpack_values
