"""Emulate low-precision number formats bit for bit, and train JAX models in them."""

# The imports are lazy, so that `import jfloat` and `jfloat --help` load neither JAX nor Flax.
lazy import jfloat.lm as lm
lazy import jfloat.optim as optim
lazy from jfloat.accumulators import (
    AetherMAC as AetherMAC,
    ExactAccumulator as ExactAccumulator,
    FormatAccumulator as FormatAccumulator,
    TensorCore as TensorCore,
    as_accumulator as as_accumulator,
)
lazy from jfloat.cast import (
    decode as decode,
    encode as encode,
    lfsr_states as lfsr_states,
    round as round,
    view_as as view_as,
    view_codes as view_codes,
)
lazy from jfloat.checkpoint import export as export, load as load, save as save
lazy from jfloat.collectives import all_reduce as all_reduce
lazy from jfloat.diagnostics import (
    Diagnosis as Diagnosis,
    diagnose as diagnose,
    error_stats as error_stats,
    monitor as monitor,
    propose_rules as propose_rules,
    sensitivity as sensitivity,
)
lazy from jfloat.formats import (
    AetherFormat as AetherFormat,
    CodebookFormat as CodebookFormat,
    FloatFormat as FloatFormat,
    Format as Format,
    IntFormat as IntFormat,
    Specials as Specials,
    TableFormat as TableFormat,
    as_format as as_format,
)
lazy from jfloat.matmuls import (
    Recipe as Recipe,
    as_recipe as as_recipe,
    dot_general as dot_general,
    matmul as matmul,
)
lazy from jfloat.quantization import (
    Blocks as Blocks,
    Delayed as Delayed,
    ErrorStats as ErrorStats,
    PerChannel as PerChannel,
    PerTensor as PerTensor,
    QuantizedArray as QuantizedArray,
    Quantizer as Quantizer,
    as_quantizer as as_quantizer,
    calibrate as calibrate,
    dequantize as dequantize,
    fake_quantize as fake_quantize,
    quantize as quantize,
)
lazy from jfloat.rounding import Stochastic as Stochastic
lazy from jfloat.transforms import (
    audit as audit,
    scaling_state as scaling_state,
    transform as transform,
)

__all__ = sorted(name for name in list(globals()) if not name.startswith("_"))
