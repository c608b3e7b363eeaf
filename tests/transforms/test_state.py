"""The state of delayed scaling, against a NumPy implementation of Transformer Engine's rule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import P, lax

import jfloat as jf
from tests import oracle, transformer_engine as te
from tests.optim.helpers import allow_dtype_promotion
from tests.oracle import TABLES
from tests.transforms.helpers import KEY, assert_trees_close, assert_trees_equal, sample_normal

RECIPE = jf.Recipe("e4m3:delayed3", "e4m3:delayed3", "e5m2:delayed3")
X, W, DY = sample_normal(8, 6), sample_normal(6, 6), sample_normal(8, 6, seed=1)
MESH = jax.sharding.Mesh(jax.devices(), ("data",))
ROW_SHARDING = jax.NamedSharding(MESH, P("data"))


def compute_loss(w, x, dy):
    """The gradient of this loss with respect to the matmul's result is `dy`."""
    return (x @ w * dy).sum()


def compute_amax(x, axis=None):
    return np.abs(x).max(axis)


def get_latest_amaxes(state):
    return jax.tree.map(lambda ref: ref[..., 1], state)


INPUT_AMAXES = {
    "activation": compute_amax(X),
    "weight": compute_amax(W),
    "gradient": compute_amax(DY),
}


def test_scales_start_at_one_and_then_follow_amax_history():
    transformed = jf.transform(compute_loss, RECIPE)
    state = jf.scaling_state(transformed, W, X, DY)
    run_step = jax.jit(jax.value_and_grad(transformed, (0, 1)))
    references = [te.DelayedQuantizer(dtype, 3) for dtype in (te.E4M3, te.E4M3, te.E5M2)]
    for factor in np.float32([1e-3, 900, 1, np.nan, 2, 3, 0, 0, 0, 0, 5, 1]):
        x, dy = np.float32(X * factor), np.float32(DY * 1e-6)
        w = np.float32(W / (1 + np.nan_to_num(factor)))
        quantized_x, quantized_w, quantized_dy = (
            reference.quantize(tensor)
            for reference, tensor in zip(references, (x, w, dy), strict=True)
        )
        loss, (dw, dx) = run_step(w, x, dy, scaling_state=state)
        for actual, expected in (
            (loss, (quantized_x @ quantized_w * dy).sum()),
            (dw, quantized_x.T @ quantized_dy),
            (dx, quantized_dy @ quantized_w.T),
        ):
            tolerance = 1e-6 * np.nan_to_num(compute_amax(expected))
            np.testing.assert_allclose(
                actual, expected, rtol=1e-4, atol=tolerance, equal_nan=np.isnan(factor)
            )


def quantize_sequence(tensor, steps, history_length=1024):
    """Return each square matrix of `steps` as a delayed `tensor`, and the reference's values."""
    name, dtype = ("e5m2", te.E5M2) if tensor == "gradient" else ("e4m3", te.E4M3)
    recipe = jf.Recipe(**{tensor: f"{name}:delayed{history_length}"})
    transformed, identity = jf.transform(lambda w, x: x @ w, recipe), jnp.eye(len(steps[0]))
    state = jf.scaling_state(transformed, identity, identity)

    @jax.jit
    def run_step(values, state):
        x, w, dy = (
            values if tensor == t else identity for t in ("activation", "weight", "gradient")
        )
        y, vjp = jax.vjp(lambda w, x: transformed(w, x, scaling_state=state), w, x)
        _, dx = vjp(dy)
        return dx if tensor == "gradient" else y

    reference = te.DelayedQuantizer(dtype, history_length)
    results = [(run_step(step, state), reference.quantize(step)) for step in np.float32(steps)]
    return np.moveaxis(np.float32(results), 1, 0)


@pytest.mark.parametrize("tensor", ["activation", "weight", "gradient"])
def test_scale_adapts_after_nan_and_zeros(tensor):
    inputs = [1, np.nan, 50, 50, 50, 0, 900, 900, np.nan, np.nan, 1e4, 1e4]
    actual, expected = quantize_sequence(tensor, np.reshape(inputs, (-1, 1, 1)))
    oracle.assert_bits_equal(actual, expected)
    values = [1, np.nan, 1, 50, 50, 0, 50, 900, np.nan, np.nan, 900, 1e4]
    np.testing.assert_allclose(actual.ravel(), values, rtol=2e-7)


@pytest.mark.parametrize("tensor", ["activation", "weight", "gradient"])
def test_amax_of_tensor_with_nan_comes_from_its_other_elements(tensor):
    steps = [np.ones((2, 2)), [[np.nan, 50], [1, 1]], np.full((2, 2), 50)]
    actual, expected = quantize_sequence(tensor, steps)
    oracle.assert_bits_equal(actual[-1], expected[-1])
    np.testing.assert_allclose(actual[-1], 50, rtol=2e-7)


def test_inf_is_nan_and_keeps_scale_while_it_is_in_history():
    inputs = [1, np.inf, 50, 50, 50, 50]
    actual, expected = quantize_sequence("gradient", np.reshape(inputs, (-1, 1, 1)), 3)
    np.testing.assert_allclose(actual.ravel(), [1, np.nan, 1, 1, 1, 50], rtol=2e-7)
    oracle.assert_bits_equal(actual[2:], expected[2:])


@pytest.mark.parametrize("tensor", ["activation", "gradient"])
def test_ties_round_as_in_transformer_engine(tensor):
    # Many of these 8-bit inputs scale to within a float32 ulp of a tie.
    integers = np.random.default_rng(0).integers(-255, 256, (32, 32))
    amaxes = [*range(7, 256, 7), *range(1, 256, 6)]
    steps = [np.clip(integers, -amax, amax) * 2.0**-40 for amax in amaxes for _ in range(2)]
    actual, expected = quantize_sequence(tensor, steps, 1)
    np.testing.assert_array_equal(actual, expected)


def test_nan_in_restored_history_is_ignored():
    transformed = jf.transform(compute_loss, RECIPE)
    state = jf.scaling_state(transformed, W, X, DY)
    state["arg0"]["activation"][...] = jnp.float32([1e-3, np.nan, 1e-3, 0])
    jax.grad(transformed)(W, X, DY, scaling_state=state)
    assert state["arg0"]["activation"][0] == compute_amax(X)


def test_forward_pass_does_not_update_state():
    transformed = jf.transform(compute_loss, "fp8_delayed")
    state = jf.scaling_state(transformed, W, X, DY)
    transformed(W, X, DY, scaling_state=state)
    assert [(ref.shape, ref[...].any()) for ref in jax.tree.leaves(state)] == [((1025,), False)] * 3


def test_scaling_state_and_monitor_are_both_updated_by_one_call():
    transformed = jf.transform(compute_loss, RECIPE)
    state, monitor = jf.scaling_state(transformed, W, X, DY), jf.monitor(transformed, W, X, DY)
    run_step = jax.jit(jax.grad(transformed))
    references = {
        "activation": te.DelayedQuantizer(te.E4M3, 3),
        "weight": te.DelayedQuantizer(te.E4M3, 3),
        "gradient": te.DelayedQuantizer(te.E5M2, 3),
    }
    # The second step saturates, because its scales come from the first step's smaller tensors.
    for factor in (1, 4):
        w, x, dy = (np.asarray(tensor) * np.float32(factor) for tensor in (W, X, DY))
        run_step(w, x, dy, scaling_state=state, rounding_monitor=monitor)
        metrics, latest_amaxes = monitor.read().scalars(), get_latest_amaxes(state)["arg0"]
        for operand, tensor in {"activation": x, "weight": w, "wgrad_gradient": dy}.items():
            name = operand.removeprefix("wgrad_")
            errors = np.float64(tensor) - references[name].quantize(tensor)
            expected_sqnr = 10 * np.log10((tensor**2).sum() / (errors**2).sum())
            assert metrics[f"arg0/{operand}/sqnr"] == pytest.approx(expected_sqnr, rel=1e-4)
            assert metrics[f"arg0/{operand}/amax"] == compute_amax(tensor)
            assert latest_amaxes[name] == compute_amax(tensor)


def test_matmul_without_backward_pass_uses_current_amax():
    def apply_model(params, x):
        return compute_loss(params["head"], lax.stop_gradient(x @ params["frozen"]), DY)

    params, x, transformed = {"frozen": W, "head": W}, X * 1e-5, jf.transform(apply_model, RECIPE)
    state = jf.scaling_state(transformed, params, x)
    for _ in range(2):
        jax.grad(transformed)(params, x, scaling_state=state)
    quantized_x, quantized_w = (
        np.multiply(*oracle.quantize_per_tensor(TABLES["e4m3"], tensor)) for tensor in (x, W)
    )
    actual = get_latest_amaxes(state)["head"]["activation"]
    np.testing.assert_allclose(actual, compute_amax(quantized_x @ quantized_w), rtol=1e-5)


def test_scan_over_inputs_with_position_embeddings_has_one_history():
    def apply_recurrence(params, x):
        apply_cell = lambda hidden, row: (hidden @ params["w"] + row, None)
        return lax.scan(apply_cell, x[0], x + params["positions"])[0]

    state = jf.scaling_state(jf.transform(apply_recurrence, RECIPE), {"w": W, "positions": X}, X)
    assert state["w"]["weight"].shape == (4,)


def test_gradient_accumulation_clipping_and_weight_decay_do_not_affect_state():
    transformed = jf.transform(compute_loss, RECIPE)
    state = jf.scaling_state(transformed, W, X, DY)
    optimizer = allow_dtype_promotion(
        optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(0.1, weight_decay=0.5))
    )

    @jax.jit
    def compute_update(w, state):
        def accumulate_gradient(total, factor):
            gradient = jax.grad(transformed)(w, X * factor, DY * factor, scaling_state=state)
            return total + gradient, None

        total, _ = lax.scan(accumulate_gradient, jnp.zeros_like(w), jnp.float32([1, 4]))
        return optimizer.update(total, optimizer.init(w), w)[0]

    assert np.isfinite(compute_update(W, state)).all()
    refs = state["arg0"]
    assert_trees_close(refs["gradient"][...], compute_amax(DY) * np.float32([4, 4, 1, 0]))
    assert_trees_close(refs["weight"][...], compute_amax(W) * np.float32([1, 1, 1, 0]))


def test_stacked_layers_have_separate_histories_and_recurrent_iterations_share_one():
    factors = np.float32([1, 8, 2])

    def apply_model(params, x):
        @jax.checkpoint
        def apply_stacked_layer(_, inputs):
            w, factor = inputs
            return None, compute_loss(w, x, DY * factor)

        apply_recurrent_layer = lambda _, factor: (None, compute_loss(params["w"], x * factor, DY))
        _, stack_losses = lax.scan(apply_stacked_layer, None, (params["stack"], factors))
        _, recurrent_losses = lax.scan(apply_recurrent_layer, None, factors)
        return stack_losses.sum() + recurrent_losses.sum() + 3 * compute_loss(params["w"], x, DY)

    params = {"stack": sample_normal(3, 6, 6), "w": W}
    transformed = jf.transform(apply_model, RECIPE)
    state = jf.scaling_state(transformed, params, X)
    jax.jit(lambda params: jax.grad(transformed)(params, X, scaling_state=state))(params)
    expected = {
        "stack": {
            "activation": np.full(3, compute_amax(X)),
            "weight": compute_amax(params["stack"], (1, 2)),
            "gradient": compute_amax(DY) * factors,
        },
        "w": INPUT_AMAXES | {"activation": 8 * compute_amax(X)},
        "w (2)": INPUT_AMAXES | {"gradient": 3 * compute_amax(DY)},
    }
    assert_trees_close(get_latest_amaxes(state), expected)


def create_shard_map_loss(check_vma):
    compute_device_losses = jax.shard_map(
        lambda *args: compute_loss(*args)[None],
        mesh=MESH,
        in_specs=(P(), P("data"), P("data")),
        out_specs=P("data"),
        check_vma=check_vma,
    )
    return lambda *args: compute_device_losses(*args).sum()


@pytest.mark.multi_device
@pytest.mark.parametrize(
    "loss",
    [compute_loss, create_shard_map_loss(check_vma=True), create_shard_map_loss(check_vma=False)],
    ids=["jit", "shard_map", "shard_map_without_check_vma"],
)
def test_amax_of_sharded_batch_is_maximum_over_devices(loss):
    transformed = jf.transform(loss, "fp8_delayed")
    x = jax.device_put(X, ROW_SHARDING)
    state = jf.scaling_state(transformed, W, x, DY)
    jax.jit(jax.grad(transformed))(W, x, DY, scaling_state=state)
    assert_trees_close(get_latest_amaxes(state), {"arg0": INPUT_AMAXES})


@pytest.mark.multi_device
def test_grad_inside_shard_map_updates_replicated_state():
    transformed = jf.transform(compute_loss, RECIPE)
    state = jf.scaling_state(transformed, W, jax.device_put(X, ROW_SHARDING), DY)

    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=(P(), P("data"), P("data"), P()), out_specs=P())
    def compute_gradient(w, x, dy, state):
        return jax.grad(transformed)(w, x, dy, scaling_state=state)

    compute_gradient(W, X, DY, state)
    assert_trees_close(get_latest_amaxes(state), {"arg0": INPUT_AMAXES})


def test_state_update_under_outer_vmap_raises():
    transformed = jf.transform(compute_loss, RECIPE)
    state = jf.scaling_state(transformed, W, X, DY)
    compute_losses = jax.vmap(lambda *args: transformed(*args, scaling_state=state), (None, 0, 0))
    with pytest.raises(Exception, match="unbatched array reference"):
        jax.grad(lambda w: compute_losses(w, X, DY).sum())(W)


def test_restored_checkpoint_resumes_bit_for_bit(tmp_path):
    model = jf.transform(linen.Dense(6), "fp8_delayed")
    variables = model.init(KEY, X)

    @jax.jit
    def run_step(variables, state, step_index):
        options = {"rngs": {"rounding": jax.random.key(step_index)}, "scaling_state": state}
        loss = lambda variables: (model.apply(variables, X, **options) ** 2).sum()
        gradients = jax.grad(loss)(variables)
        return jax.tree.map(lambda value, gradient: value - 0.01 * gradient, variables, gradients)

    def create_state():
        return jf.scaling_state(model, variables, X)

    state = create_state()
    for step_index in range(2):
        variables = run_step(variables, state, step_index)
    jf.save(tmp_path / "checkpoint", (variables, state))
    restored = jf.load(tmp_path / "checkpoint", like=(variables, create_state()))
    expected = run_step(variables, state, 2)
    assert_trees_equal(run_step(*restored, 2), expected)
    without_history = run_step(variables, create_state(), 2)
    assert np.abs(without_history["params"]["kernel"] - expected["params"]["kernel"]).max() > 0


def test_nnx_module_accepts_scaling_state_keyword():
    model = jf.transform(nnx.Linear(6, 6, rngs=nnx.Rngs(0)), RECIPE)
    state = jf.scaling_state(model, X)
    nnx.jit(nnx.grad(lambda model, state: (model(X, scaling_state=state) * DY).sum()))(model, state)
    assert get_latest_amaxes(state)["kernel"]["gradient"] == compute_amax(DY)


def test_missing_or_invalid_state_raises():
    transformed = jf.transform(compute_loss, RECIPE)
    with pytest.raises(ValueError, match="delayed scaling needs its state"):
        transformed(W, X, DY)
    arrays = jax.tree.map(lambda ref: ref[...], jf.scaling_state(transformed, W, X, DY))
    with pytest.raises(ValueError, match=r"scaling_state must have a jax\.Ref of shape \(4,\)"):
        transformed(W, X, DY, scaling_state=arrays)
    with pytest.raises(ValueError, match=r"needs jfloat\.transform and a jfloat\.scaling_state"):
        jf.matmul(X, W, RECIPE)
    with pytest.raises(ValueError, match="one history of amaxes, but wgrad_activation"):
        jf.Recipe("e4m3:delayed", wgrad_activation="e4m3:delayed8")


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
def test_rematerialized_calls_use_scales_of_forward_pass(is_scanned):
    transformed, batches = jf.transform(compute_loss, RECIPE), np.stack([X, 3 * X])
    state = jf.scaling_state(transformed, W, X, DY)
    batch_loss = jax.checkpoint(jax.jit(lambda w, x: transformed(w, x, DY, scaling_state=state)))

    def compute_total_loss(w):
        if is_scanned:
            return lax.map(lambda x: batch_loss(w, x), batches).sum()
        return sum(batch_loss(w, x) for x in batches)

    # Both forward passes precede any update, so every scale is still 1.
    quantized_dy = te.DelayedQuantizer(te.E5M2, 3).quantize(DY)
    expected = sum(te.DelayedQuantizer(te.E4M3, 3).quantize(x).T @ quantized_dy for x in batches)
    assert_trees_close(jax.jit(jax.grad(compute_total_loss))(W), expected)
    assert state["arg0"]["activation"][1:].tolist() == [compute_amax(X), compute_amax(3 * X), 0]
