"""How hardware sums a matmul's products: tensor cores, AetherFloat's unit, any format, exactly."""

from jfloat.accumulators.aether import AetherMAC
from jfloat.accumulators.base import Accumulator
from jfloat.accumulators.exact import ExactAccumulator
from jfloat.accumulators.format import FormatAccumulator
from jfloat.accumulators.registry import AccumulatorLike, as_accumulator
from jfloat.accumulators.tensor_core import TensorCore
