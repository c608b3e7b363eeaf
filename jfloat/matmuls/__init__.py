"""Recipes, and the differentiable matmuls that follow one."""

from jfloat.matmuls.api import dot_general, matmul
from jfloat.matmuls.config import MatmulAuxInputs, MatmulConfig, Report
from jfloat.matmuls.convolution import ConvParams, jfloat_conv_general_dilated
from jfloat.matmuls.lazy_weight import (
    LayoutOperation,
    LazyWeight,
    check_block_axis,
)
from jfloat.matmuls.quantized_matmul import jfloat_dot_general
from jfloat.matmuls.ragged_dot import jfloat_ragged_dot
from jfloat.matmuls.recipe import MATMULS, OPERANDS, TENSORS, Recipe, RecipeLike, as_recipe
from jfloat.matmuls.reports import attach_report
from jfloat.matmuls.shared_gradients import (
    create_cond_marker,
    reject_batched_cond,
    reject_shared_gradients,
    reject_weight_copies,
)
from jfloat.matmuls.straight_through import is_forward_only, raise_unsupported_derivative
from jfloat.matmuls.tangent import Tangents, apply_linear_map, drop_zeros
