import gc
from pathlib import Path

import jax
import pytest
from hypothesis import settings

ROOT = Path(__file__).parents[1]
MULTI_DEVICE_COUNT = 8

# Implicit promotion in the library could change bits, or broadcast a scale along the wrong axis.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)  # JAX's caches make each collection slow.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("multi_device") and jax.device_count() < MULTI_DEVICE_COUNT:
        pytest.skip(f"needs {MULTI_DEVICE_COUNT} devices: run it with scripts/test")


@pytest.fixture
def peers():
    """The directory of other libraries' recorded results, which is not part of the project."""
    directory = ROOT.parent / "shared/data/peers"
    if not directory.exists():
        pytest.skip("needs other libraries' recorded results")
    return directory
