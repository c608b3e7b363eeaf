import pickle
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState

import jfloat as jf
from tests import oracle
from tests.optim.helpers import allow_dtype_promotion
from tests.oracle import TABLES, assert_bits_equal
from tests.quantization.reference import sample_normal
from tests.transforms.helpers import assert_trees_equal

X = sample_normal((32, 32))


def create_target(quantizer, shape=X.shape, dtype=jnp.float32, axis=-1):
    return jax.eval_shape(lambda: jf.quantize(jnp.zeros(shape, dtype), quantizer, axis=axis))


@pytest.mark.parametrize("quantizer", ["af8", "e2m1:unscaled", "int4:channel", "nvfp4", "tf32"])
def test_packed_array_round_trips_through_bytes_and_state_dict(quantizer):
    packed, target = jf.quantize(X, quantizer, axis=0), create_target(quantizer, axis=0)
    data = serialization.to_bytes(packed)
    for restored in (
        serialization.from_bytes(target, data),
        serialization.from_state_dict(target, serialization.msgpack_restore(data)),
        serialization.from_state_dict(target, serialization.to_state_dict(packed)),
    ):
        assert_bits_equal(jf.dequantize(restored), jf.dequantize(packed))
    assert len(data) < packed.nbytes + 300


def test_restored_parameters_run_in_transformed_model():
    data = serialization.to_bytes({"layers": [{"kernel": jf.quantize(X, "mxfp4", axis=0)}]})
    params = serialization.from_bytes(
        {"layers": [{"kernel": create_target("mxfp4", axis=0)}]}, data
    )
    layer = jf.transform(lambda params, x: x @ params["layers"][0]["kernel"], "fp32")
    expected = oracle.fake_quantize_mx(TABLES["e2m1"], X, axis=0)
    np.testing.assert_array_equal(layer(params, jnp.eye(32)), expected)


def test_train_state_with_packed_moments_resumes_bit_for_bit():
    adam = allow_dtype_promotion(optax.adam(0.1))
    optimizer = jf.optim.quantize_state(adam, "mxfp8", key=jax.random.key(0))
    initial = TrainState.create(apply_fn=None, params={"w": X}, tx=optimizer)
    run_step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    trained = run_step(initial)
    restored = serialization.from_bytes(initial, serialization.to_bytes(trained))
    assert_trees_equal(run_step(restored), run_step(trained))


def create_codebook_quantizer(middle):
    return jf.Quantizer(jf.CodebookFormat([-1, 0, middle, 1]), jf.PerTensor())


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        ("mxfp8", {"quantizer": "mxfp8_e5m2"}, "quantizer is mxfp8 in the state and mxfp8_e5m2 in"),
        ("mxfp4", {"shape": (32, 31)}, r"shape is \(32, 32\) in the state and \(32, 31\) in"),
        ("e4m3", {"axis": 0}, "axis is -1 in the state and -2 in"),
        ("mxfp4", {"dtype": jnp.bfloat16}, "dtype is float32 in the state and bfloat16 in"),
        (
            create_codebook_quantizer(0.5),
            {"quantizer": create_codebook_quantizer(0.25)},
            "quantizer",
        ),
        (
            jf.Quantizer("e4m3", jf.PerTensor(1.0)),
            {"quantizer": jf.Quantizer("e4m3", jf.PerTensor(2.0))},
            "quantizer",
        ),
    ],
)
def test_target_with_other_static_fields_raises(saved, target, message):
    data = serialization.to_bytes({"w": jf.quantize(X, saved)})
    with pytest.raises(ValueError, match=f"packed array at './w': its {message}"):
        serialization.from_bytes({"w": create_target(**{"quantizer": saved} | target)}, data)


def test_state_with_other_arrays_raises():
    target, per_row = create_target("e4m3"), jax.vmap(lambda row: jf.quantize(row, "e4m3"))(X)
    with pytest.raises(ValueError, match=r"tensor_scale is float32\[32\] .* and float32\[\] in"):
        serialization.from_bytes(target, serialization.to_bytes(per_row))
    with pytest.raises(ValueError, match="must be that of a packed array; got ndarray"):
        serialization.from_bytes(target, serialization.to_bytes(X))


@pytest.mark.parametrize(
    "imports",
    [
        "import flax; x = pickle.load(sys.stdin.buffer)",
        "import jfloat; x = jfloat.quantize([1.0], 'af8'); import flax",
    ],
    ids=["flax_first", "jfloat_first"],
)
def test_registration_is_independent_of_import_order(imports):
    program = f"import pickle, sys; {imports}; print(flax.serialization.to_state_dict(x)['shape'])"
    data = pickle.dumps(jf.quantize([1.0], "af8"))
    assert subprocess.check_output([sys.executable, "-c", program], input=data).strip() == b"(1,)"


@dataclass(frozen=True)
class CustomFormat(jf.TableFormat):
    middle: float
    name = "custom"

    def values(self):
        return np.float32([-1, 0, self.middle, 1])


def test_user_defined_format_with_same_name_and_other_values_raises():
    saved, other = (jf.Quantizer(CustomFormat(middle), jf.PerTensor()) for middle in (0.5, 0.25))
    data = serialization.to_bytes(jf.quantize([0.5, 1.0], saved))
    assert jf.dequantize(serialization.from_bytes(create_target(saved, (2,)), data))[0] == 0.5
    with pytest.raises(ValueError, match="its quantizer_checksum is"):
        serialization.from_bytes(create_target(other, (2,)), data)
