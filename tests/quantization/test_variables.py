"""The encodings of packed moments in the state of an `nnx.Optimizer`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jfloat as jf
from jfloat.quantization.variables import check_encodings, serialize_encodings
from tests.optim.helpers import allow_dtype_promotion


def create_optimizer_state(quantizer, step_count=0, **options):
    model = nnx.Linear(2, 64, use_bias=False, rngs=nnx.Rngs(0))
    momentum = allow_dtype_promotion(optax.trace(0.9))
    packed = jf.optim.quantize_state(momentum, quantizer, key=jax.random.key(0), **options)
    optimizer = nnx.Optimizer(model, packed, wrt=nnx.Param)
    for _ in range(step_count):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    return nnx.state(optimizer)


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ("e4m3", "e5m2"),
        ("e4m3", "int8:tensor"),
        ("mxfp8", "e4m3:mx40"),
        ("nvfp4", "e2m1:block16,e5m2,tensor"),
    ],
)
def test_other_encoding_with_same_arrays_raises(saved, other):
    metadata = serialize_encodings(create_optimizer_state(saved, step_count=1))
    with pytest.raises(ValueError, match=r"same quantizers as the file; '.*trace/kernel/codes' is"):
        check_encodings("file", metadata, create_optimizer_state(other))
    check_encodings("file", metadata, create_optimizer_state(saved, rounding=None))
    check_encodings("file", {}, create_optimizer_state(other))


def test_tree_without_variables_of_codes_has_no_metadata():
    tree = {"a": [nnx.Param(jnp.ones(2)), None], 0: jf.quantize(jnp.ones(2), "e4m3"), "b": "text"}
    assert serialize_encodings(tree) is None


def test_load_raises_for_optimizer_with_other_quantizer(tmp_path):
    jf.save(tmp_path / "state", create_optimizer_state("e4m3"))
    with pytest.raises(ValueError, match=r"is e4m3 in .* and e5m2 in `like`"):
        jf.load(tmp_path / "state", like=create_optimizer_state("e5m2"))
