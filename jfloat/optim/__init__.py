"""optax transformations that keep parameters and optimizer state in low precision."""

from jfloat.optim.params import RoundParamsState, round_params
from jfloat.optim.state import QuantizedState, quantize_state

__all__ = ["QuantizedState", "RoundParamsState", "quantize_state", "round_params"]
