"""The operations that each platform implements differently. No choice changes a quantized bit.

`xla` has the portable implementation and the documentation of each operation. `cpu` and `gpu`
override some of them. JAX traces every implementation, and keeps only the one for the platform that
the program is compiled for, so the host that traces it has no effect.
"""

import functools
from collections.abc import Callable
from typing import cast

from jax import lax

from jfloat.backends import cpu, gpu, xla
from jfloat.backends.patches import Patches
from jfloat.backends.xla import COLUMNS, ROWS, MatmulAxes, dot_in_float32, sum_in_one_pass


def _dispatch[Function: Callable[..., object]](
    default: Function, **by_platform: Callable[..., object]
) -> Function:
    @functools.wraps(default)
    def run_on_platform(*args: object, **kwargs: object) -> object:
        functions: dict[str, Callable[..., object]] = {"default": default, **by_platform}
        return lax.platform_dependent(
            **{name: functools.partial(f, *args, **kwargs) for name, f in functions.items()}
        )

    return cast(Function, run_on_platform)


# Quantization.
prevent_bitcast_folding = _dispatch(xla.prevent_bitcast_folding, cpu=cpu.prevent_bitcast_folding)
reduce_max = _dispatch(xla.reduce_max, cpu=cpu.reduce_max)
divide = _dispatch(xla.divide, cpu=cpu.divide)
multiply_exactly = _dispatch(xla.multiply_exactly, cuda=gpu.multiply_exactly)
select_arithmetic = _dispatch(xla.select_arithmetic, cpu=cpu.select_arithmetic)

# Matmuls and loops.
scaled_matmul = _dispatch(xla.scaled_matmul, cpu=cpu.scaled_matmul)
scaled_convolution = _dispatch(xla.scaled_convolution, cpu=cpu.scaled_convolution)
run_row_accumulation = _dispatch(xla.run_row_accumulation, cpu=cpu.run_row_accumulation)
fold_leading_axis = _dispatch(xla.fold_leading_axis, cpu=cpu.fold_leading_axis)
map_rows = _dispatch(xla.map_rows, cpu=cpu.map_rows)

# Statistics.
count_occurrences = _dispatch(xla.count_occurrences, cpu=cpu.count_occurrences)
sum_errors = _dispatch(xla.sum_errors, cpu=cpu.sum_errors)

# Scheduling.
materialize = _dispatch(xla.materialize, cpu=cpu.materialize)
prevent_reduction_merging = _dispatch(
    xla.prevent_reduction_merging, cpu=cpu.prevent_reduction_merging
)
add_control_dependency = _dispatch(xla.add_control_dependency, cpu=cpu.add_control_dependency)
run_state_update = _dispatch(xla.run_state_update, cpu=cpu.run_state_update)
