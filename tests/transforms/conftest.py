import jax
import pytest


@pytest.fixture(autouse=True)
def _use_float32_reference_matmuls():
    """An accelerator's default precision would round the operands of an unquantized matmul."""
    # The CPU keeps its default, so that the tests there show that jfloat sets its own precision.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield
