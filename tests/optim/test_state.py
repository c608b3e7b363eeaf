import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jfloat as jf
from jfloat.backends import cpu
from tests import oracle
from tests.optim.helpers import allow_dtype_promotion, compute_trajectory, set_dtype_promotion
from tests.oracle import TABLES
from tests.transforms.helpers import assert_trees_equal, measure_cpu_scratch_bytes

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
PARAMS = {"w": jnp.ones((8, 32)), "b": jnp.ones(32), "gain": jnp.ones(())}
GRADIENTS = jax.tree.map(lambda x: np.float32(RNG.normal(size=(6, *x.shape))), PARAMS)
SCHEDULE = optax.cosine_decay_schedule(0.1, 10)


def pack_moments(optimizer, quantizer="mxfp8", key=KEY, **options):
    return jf.optim.quantize_state(allow_dtype_promotion(optimizer), quantizer, key=key, **options)


def count_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("quantizer", ["e4m3", "mxfp8", "int8:block32"])
def test_8_bit_adam_state_is_under_30_percent_of_float32_size(quantizer):
    params = {"w": jnp.ones((256, 128)), "short_rows": jnp.ones((4096, 2)), "b": jnp.ones(128)}
    adam = optax.adam(1e-3)
    packed_state = jax.eval_shape(pack_moments(adam, quantizer).init, params)
    float32_state = jax.eval_shape(adam.init, params)
    assert 0.25 < count_bytes(packed_state) / count_bytes(float32_state) < 0.3


def test_momentum_is_rounded_between_steps_but_not_within_step():
    optimizer = pack_moments(optax.sgd(1.0, momentum=0.5), "mxfp4", rounding=None)
    trajectory = compute_trajectory(optimizer, PARAMS["w"], GRADIENTS["w"])
    expected, momentum = np.ones((8, 32), np.float32), np.float32(0)
    for gradient, actual in zip(GRADIENTS["w"], trajectory, strict=True):
        expected = expected - (gradient + momentum / 2)
        momentum = np.float32(oracle.fake_quantize_mx(TABLES["e2m1"], gradient + momentum / 2))
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE)),
        optax.inject_hyperparams(optax.lamb)(SCHEDULE),
        optax.adafactor(0.1, min_dim_size_to_factor=4, momentum=0.9),
        optax.MultiSteps(optax.amsgrad(0.1), 2),
        optax.masked(optax.yogi(0.1), {"w": True, "b": False, "gain": True}),
        optax.contrib.schedule_free_adamw(0.1),
    ],
    ids=["adamw", "lamb", "adafactor", "multi_steps", "masked", "schedule_free"],
)
def test_fp32_moments_reproduce_wrapped_optimizer(optimizer, monkeypatch):
    monkeypatch.setattr(cpu, "_STAGE_ELEMENT_COUNT", 16)
    actual = compute_trajectory(pack_moments(optimizer, "fp32", rounding=None), PARAMS, GRADIENTS)
    expected = compute_trajectory(allow_dtype_promotion(optimizer), PARAMS, GRADIENTS)
    for name in PARAMS:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5, equal_nan=False)


def test_cpu_stage_count_does_not_change_packed_moments(monkeypatch):
    optimizer, gradients = pack_moments(optax.adam(0.1)), list(GRADIENTS["w"][:3])

    def run_two_steps():
        """Return the jaxpr of a step, and the second step's updates and state."""
        with jax.default_device(jax.devices("cpu")[0]):
            # A new function is traced again, under the current stage size.
            update = jax.jit(lambda state: optimizer.update(gradients, state))
            _, state = update(optimizer.init(gradients))
            return str(update.trace(state).jaxpr), update(state)

    one_stage_jaxpr, expected = run_two_steps()
    monkeypatch.setattr(cpu, "_STAGE_ELEMENT_COUNT", gradients[0].size)
    three_stage_jaxpr, actual = run_two_steps()
    # Each later stage adds a control dependency, which is a select.
    assert three_stage_jaxpr.count("_where") > one_stage_jaxpr.count("_where")
    assert_trees_equal(actual, expected)


def test_only_moments_are_packed():
    create_optimizer = optax.inject_hyperparams(optax.contrib.schedule_free_adamw, "warmup_steps")
    optimizer = optax.MultiSteps(create_optimizer(0.1, weight_decay=jnp.zeros(32)), 2)
    state = jax.eval_shape(pack_moments(optimizer).init, PARAMS)
    is_packed = lambda leaf: isinstance(leaf, jf.QuantizedArray)
    paths = [path for path, leaf in jax.tree.leaves_with_path(state, is_packed) if is_packed(leaf)]
    assert [jax.tree_util.keystr(path[-2:]) for path in paths] == [".nu['b']", ".nu['w']"]


@pytest.mark.parametrize("rounding", ["stochastic", None])
@pytest.mark.parametrize("quantizer", ["e4m3", "int8:block32", "af8"])
def test_adam_update_stays_bounded_for_tiny_second_moments(quantizer, rounding):
    gradients = np.zeros((20, 64), np.float32)
    gradients[:10] = np.geomspace(1, 1e-6, 64) * (-1) ** np.arange(64)
    optimizer = pack_moments(optax.adam(1.0), quantizer, rounding=rounding)
    params = compute_trajectory(optimizer, jnp.zeros(64), gradients)
    assert np.abs(np.diff(params, axis=0)).max() < 3


@pytest.mark.parametrize("quantizer", ["mxfp8", "bf16"])
def test_slow_moving_average_is_unbiased_and_decays_to_zero(quantizer):
    gradients = np.zeros((400, 2, 4096), np.float32)
    gradients[:, 0], gradients[0, 1] = 1, -1
    optimizer = pack_moments(optax.ema(0.99, debias=False), quantizer)
    params = compute_trajectory(optimizer, jnp.zeros((2, 4096)), gradients)
    step_response, impulse_response = np.diff(params, axis=0)[-1]
    assert step_response.mean() == pytest.approx(1 - 0.99**400, rel=0.03)
    assert impulse_response.mean() == pytest.approx(-0.01 * 0.99**399, abs=5e-5)


@pytest.mark.parametrize(
    "quantizer", ["af8", "FP16", "bf16", "hif8", "nvfp4", "int8:block32,fp16,tensor"]
)
def test_adam_step_size_is_independent_of_gradient_size(quantizer):
    """Under a constant gradient g, each step of Adam is the learning rate times -sign(g)."""
    optimizer, magnitudes = (
        pack_moments(optax.adam(1e-3, eps=0), quantizer),
        [1e-9, 1e-5, 1e-3, 1e3, 1e9],
    )
    gradients = np.float32(magnitudes)[:, None, None] * np.full((20, 1024), -1, np.float32)
    params = jax.vmap(lambda g: compute_trajectory(optimizer, jnp.zeros(1024), g))(gradients)
    np.testing.assert_allclose(np.diff(params, axis=1)[:, -1].mean(-1), 1e-3, rtol=0.15)


@pytest.mark.parametrize("quantizer", ["int8", "int4", "e2m1", "e3m4", "mxfp8", "int8:block32"])
def test_adam_step_size_is_independent_of_other_rows(quantizer):
    gradients = np.full((20, 2, 2048), -1, np.float32) * np.float32([[1e3], [1e-5]])
    optimizer = pack_moments(optax.adam(1e-3), quantizer)
    params = compute_trajectory(optimizer, jnp.zeros((2, 2048)), gradients)
    np.testing.assert_allclose(np.diff(params, axis=0)[-1].mean(-1), 1e-3, rtol=0.15)


@pytest.mark.parametrize("quantizer", ["e4m3", "e5m2", "int8:tensor"])
def test_tensor_scale_is_kept_if_explicit_or_format_is_wide(quantizer):
    state = jax.eval_shape(pack_moments(optax.trace(0.9), quantizer).init, PARAMS["w"])
    assert state.inner_state.trace.quantizer.scaling == jf.PerTensor()


@pytest.mark.parametrize(
    ("quantizer", "message"),
    [
        ("e4m3:unscaled", r"range from 0.00195 to 448\. .*use 'e4m3:mx32'"),
        (jf.Quantizer("af8", None), "use 'af8:mx32'"),
        ("e7m8b120", "use 'mxfp8' or 'bf16'"),
        ("e2m1:block16,e4m3", "whose scales limit it to the range"),
        ("int8:block32,fp16", "whose scales limit it to the range"),
        (jf.Quantizer("e4m3", jf.Blocks(128, "fp32", min_amax=1e-4)), "range from 0.0001"),
        (jf.Quantizer("e4m3", jf.PerTensor(1.0)), "calibrated amax"),
        ("e8m0", "starts at zero"),
    ],
)
def test_quantizer_with_fixed_range_raises(quantizer, message):
    with pytest.raises(ValueError, match=message):
        pack_moments(optax.adam(0.1), quantizer)


@pytest.mark.parametrize(
    ("optimizer", "quantizer", "moment"),
    [
        (optax.adam(0.1), "uint8", "0/mu/w"),
        (optax.rmsprop(0.1, momentum=0.9), "uint4:block32", "2/trace/w"),
        (optax.lion(0.1), jf.Quantizer(jf.CodebookFormat([-0.5, 0, 1]), jf.PerTensor()), "0/mu/w"),
    ],
)
def test_unsigned_format_for_signed_moment_raises(optimizer, quantizer, moment):
    optimizer, params = pack_moments(optimizer, quantizer), {"w": PARAMS["w"]}
    with pytest.raises(ValueError, match=f"'{moment}' can be negative, .* needs a zero point"):
        jax.eval_shape(lambda: optimizer.update(params, optimizer.init(params), params))


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.inject_hyperparams(optax.rmsprop)(0.1),
        optax.MultiSteps(optax.adadelta(0.1), 2),
        optax.adafactor(0.1, min_dim_size_to_factor=4),
    ],
    ids=["rmsprop", "adadelta", "adafactor"],
)
def test_unsigned_format_stores_nonnegative_moments(optimizer):
    initial, gradients = PARAMS["w"], GRADIENTS["w"] / 10 - 1
    actual = compute_trajectory(pack_moments(optimizer, "uint8"), initial, gradients)
    expected = compute_trajectory(allow_dtype_promotion(optimizer), initial, gradients)
    np.testing.assert_allclose(np.diff(actual, axis=0), np.diff(expected, axis=0), rtol=0.03)


def test_stored_gradient_and_projector_are_not_packed():
    line_search = optax.scale_by_backtracking_linesearch(5, store_grad=True)
    optimizer = optax.chain(optax.contrib.galore(0.1, rank=4), line_search)
    # A parameter may have the name of such a field.
    state = jax.eval_shape(pack_moments(optimizer).init, {"projector": PARAMS["w"]})
    is_packed = lambda leaf: isinstance(leaf, jf.QuantizedArray)
    paths = [path for path, leaf in jax.tree.leaves_with_path(state, is_packed) if is_packed(leaf)]
    assert [path[-2].name for path in paths] == ["mu", "nu"]


def test_positive_momentum_can_round_to_zero():
    """Only the positive elements of a divisor are kept from rounding to zero."""
    gradients = np.full((3, 32), 1e-6, np.float32)
    gradients[:, 0] = 1
    optimizer = pack_moments(optax.sgd(1.0, 0.9), "mxfp4")
    params = compute_trajectory(optimizer, jnp.zeros(32), gradients)
    assert np.abs(params[-1, 1:]).max() < 1e-5


def test_constant_coefficients_are_not_packed():
    coefficients = (3.4445, -4.775, 2.0315)
    state = pack_moments(optax.contrib.muon(0.1, ns_coeffs=coefficients)).init({"w": PARAMS["w"]})
    assert (optax.tree.get(state, "ns_coeffs") == np.float32(coefficients)).all()


def test_division_by_difference_of_moments_raises():
    optimizer, params = pack_moments(optax.rmsprop(0.1, centered=True)), {"w": PARAMS["w"]}
    with pytest.raises(ValueError, match="divides by one moment minus the square of another"):
        jax.eval_shape(lambda: optimizer.update(params, optimizer.init(params)))


def test_float16_gradients_do_not_underflow_and_nonfinite_moments_persist():
    optimizer = pack_moments(optax.adam(0.5), "e4m3")
    gradients = np.float16([[1e-5, 0], [np.inf, 0], [0, 0]])
    params = compute_trajectory(optimizer, jnp.ones(2, jnp.float16), gradients)
    np.testing.assert_allclose(np.float32(params[0]), [0.5, 1], atol=2e-3)
    assert np.isnan(params[2]).all()


def test_cpu_update_reuses_scratch_memory_across_moments():
    params = [jax.ShapeDtypeStruct((1024, 512), jnp.float32)] * 8
    optimizer = pack_moments(optax.adam(0.1), "e4m3")
    state = jax.eval_shape(optimizer.init, params)
    assert measure_cpu_scratch_bytes(optimizer.update, params, state) < count_bytes(params) / 2


def create_low_precision_optimizer(key=KEY):
    """Return AdamW with packed moments, rounded matrices and gradient accumulation."""
    round_matrices = optax.masked(
        jf.optim.round_params("e5m2:unscaled", key=key),
        lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )
    inner = optax.chain(pack_moments(optax.adamw(SCHEDULE), key=key), round_matrices)
    return allow_dtype_promotion(optax.MultiSteps(set_dtype_promotion(inner, "strict"), 2))


def create_model():
    return nnx.Linear(8, 32, rngs=nnx.Rngs(0))


def compute_loss(model):
    return (model(jnp.ones(8)) ** 2).sum()


def test_restored_checkpoint_resumes_bit_for_bit(tmp_path):
    """Each leaf is inside an NNX variable, and the `like` tree has another key."""
    graph, params = nnx.split(create_model())
    optimizer = create_low_precision_optimizer()

    @jax.jit
    def run_step(params, state):
        gradients = nnx.grad(compute_loss)(nnx.merge(graph, params))
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    original = params, optimizer.init(params)
    for _ in range(3):
        original = run_step(*original)
    jf.save(tmp_path / "checkpoint", original)
    other_state = create_low_precision_optimizer(jax.random.key(1)).init(params)
    restored = jf.load(tmp_path / "checkpoint", like=(params, other_state))
    for _ in range(3):
        original, restored = run_step(*original), run_step(*restored)
    assert_trees_equal(restored, original)
    kernel, bias = original[0]["kernel"][...], original[0]["bias"][...]
    np.testing.assert_allclose(kernel, oracle.round_array(TABLES["e5m2"], kernel), atol=1e-7)
    assert (bias != oracle.round_array(TABLES["e5m2"], bias)).all()


def test_nnx_optimizer_trains_and_resumes_from_checkpoint(tmp_path):
    def create_model_and_optimizer():
        model = create_model()
        return model, nnx.Optimizer(model, create_low_precision_optimizer(), wrt=nnx.Param)

    @nnx.jit
    def run_step(model, optimizer):
        optimizer.update(model, nnx.grad(compute_loss)(model))

    original, restored = create_model_and_optimizer(), create_model_and_optimizer()
    model, optimizer = original
    initial_loss = compute_loss(model)
    for _ in range(3):
        run_step(*original)
    jf.save(tmp_path / "checkpoint", nnx.state(original))
    nnx.update(restored, jf.load(tmp_path / "checkpoint", like=nnx.state(restored)))
    for _ in range(3):
        run_step(*original)
        run_step(*restored)
    assert_trees_equal(nnx.state(restored), nnx.state(original))
    assert compute_loss(model) < initial_loss / 2
    state_bytes = count_bytes(nnx.state(optimizer.opt_state.inner_opt_state))
    assert state_bytes < 0.6 * count_bytes(nnx.state(model))


def test_updates_may_differ_in_structure_from_gradients():
    lookahead = optax.lookahead(optax.sgd(1.0, 0.5), 2, 0.5)
    params = optax.LookaheadParams.init_synced(PARAMS["w"])
    gradients = np.ones((4, 8, 32), np.float32)
    assert_trees_equal(
        compute_trajectory(pack_moments(lookahead, "bf16"), params, gradients),
        compute_trajectory(allow_dtype_promotion(lookahead), params, gradients),
    )
