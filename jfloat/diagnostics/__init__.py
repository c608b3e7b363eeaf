"""What quantization does to a tensor, to each operand of a training step, and to the loss."""

from jfloat.diagnostics.diagnosis import TABLE_HEADER, Diagnosis, diagnose, monitor
from jfloat.diagnostics.loss_sensitivity import sensitivity
from jfloat.diagnostics.proposal import count_weight_bits, propose_rules
from jfloat.diagnostics.tensor_errors import error_stats
