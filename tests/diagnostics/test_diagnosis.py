import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES
from tests.transforms.helpers import assert_trees_equal

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, W, DY = (np.float32(RNG.normal(size=shape) ** 3) for shape in [(40, 48), (48, 36), (40, 36)])
X[0, :5] = 0
UNSCALED_E2M1 = jf.Recipe(*["e2m1:unscaled"] * 3, saturate_gradients=True)
E2M1_MAX = 6


def compute_loss(params, x, dy):
    """The gradient of this loss with respect to the matmul's result is `dy`."""
    return ((x @ params["w"]) * dy).sum()


def compute_reference_metrics(x, quantized_values, limits):
    """An element of `x` saturates if its magnitude exceeds its entry of `limits`."""
    x, quantized_values = np.float64(x), np.float64(quantized_values)
    return {
        "sqnr": 10 * np.log10((x**2).sum() / ((x - quantized_values) ** 2).sum()),
        "underflow": ((x != 0) & (quantized_values == 0)).mean(),
        "saturated": (np.abs(x) > limits).mean(),
        "nonfinite": 0,
        "amax": np.abs(x).max(),
    }


def compute_mxfp4_scales(x, axis):
    """Return the scale of each element's block."""
    scales = np.zeros(x.shape)
    for tile in oracle.iterate_tiles(x.shape, {axis: 32}):
        scales[tile] = 2.0 ** (np.frexp(np.abs(x[tile]).max())[1] - 3)
    return scales


def assert_operand_metrics(diagnosis, matmul_index, operand, x, quantized_values, limits):
    index = matmul_index, diagnosis.operands.index(operand)
    expected = compute_reference_metrics(x, quantized_values, limits)
    actual = {name: getattr(diagnosis, name)[index] for name in expected}
    assert actual == pytest.approx(expected, rel=1e-4)
    exponents = np.frexp(np.float64(x[x != 0]))[1] - 1
    counts = [(exponents == exponent).sum() for exponent in diagnosis.exponents]
    np.testing.assert_allclose(diagnosis.histogram[index] * x.size, counts, atol=0.01)


def assert_unscaled_e2m1_metrics(diagnosis, matmul_index, operand, x):
    quantized_values = oracle.round_array(TABLES["e2m1"], x)
    assert_operand_metrics(diagnosis, matmul_index, operand, x, quantized_values, E2M1_MAX)


def test_each_of_six_operands_has_its_own_metrics():
    loss = jf.transform(compute_loss, jf.Recipe("mxfp4", "mxfp4", "mxfp4"))
    tiny_dy = DY * np.float32(1e-25)
    diagnosis = jf.diagnose(loss, {"w": W}, X, tiny_dy)
    tensors_and_axes = {
        "activation": (X, 1),
        "weight": (W, 0),
        "dgrad_gradient": (tiny_dy, 1),
        "dgrad_weight": (W, 1),
        "wgrad_activation": (X, 0),
        "wgrad_gradient": (tiny_dy, 0),
    }
    assert diagnosis.operands == tuple(tensors_and_axes)
    for column, (operand, (x, axis)) in enumerate(tensors_and_axes.items()):
        values = oracle.fake_quantize_mx(TABLES["e2m1"], x, axis)
        scales = compute_mxfp4_scales(x, axis)
        assert_operand_metrics(diagnosis, 0, operand, x, values, E2M1_MAX * scales)
        assert diagnosis.scales[0, column].tolist() == [scales.min(), scales.max()]


def test_monitor_and_error_stats_agree_with_definitions():
    loss = jf.transform(compute_loss, jf.Recipe(activation="mxfp4", weight="e2m1:tensor"))
    monitor = jf.monitor(loss, {"w": W}, X, DY)
    jax.jit(jax.grad(loss))({"w": W}, X, DY, rounding_monitor=monitor)
    monitor_metrics = monitor.read().scalars()
    x_limits = E2M1_MAX * compute_mxfp4_scales(X, 1)
    x_metrics = compute_reference_metrics(X, oracle.fake_quantize_mx(TABLES["e2m1"], X), x_limits)
    # A tensor scale maps the amax to the format's maximum, so no element saturates.
    w_values = np.multiply(*oracle.quantize_per_tensor(TABLES["e2m1"], W))
    w_metrics = compute_reference_metrics(W, w_values, np.inf)
    assert min(x_metrics["underflow"], x_metrics["saturated"], w_metrics["underflow"]) > 0
    for operand, stats, expected in (
        ("activation", jf.error_stats(X, "mxfp4"), x_metrics),
        ("weight", jf.error_stats(W, "e2m1:tensor"), w_metrics),
    ):
        for name in ("underflow", "saturated", "sqnr"):
            assert getattr(stats, name) == pytest.approx(expected[name], rel=1e-6)
            assert monitor_metrics[f"w/{operand}/{name}"] == pytest.approx(expected[name], rel=1e-5)


def test_metrics_use_same_random_bits_as_matmul():
    loss = jf.transform(compute_loss, jf.Recipe(gradient="e5m2:tensor:stochastic"))
    # With the identity as x, the weight gradient is the quantized dy.
    args = {"w": W[:40]}, np.eye(40, dtype=np.float32), DY
    quantized_dy = jax.grad(loss)(*args, rounding_key=KEY)["w"]
    diagnosis = jf.diagnose(loss, *args, rounding_key=KEY)
    assert_operand_metrics(diagnosis, 0, "wgrad_gradient", DY, quantized_dy, np.inf)
    assert diagnosis.scalars()["w/activation/sqnr"] == np.inf


@pytest.mark.parametrize("recipe", ["mxfp4", "fp8_delayed"])
def test_monitor_preserves_results_and_measures_only_when_passed(recipe):
    model = jf.transform(nn.Sequential([nn.Dense(36), nn.gelu, nn.Dense(4)]), recipe)
    variables = model.init(KEY, X)

    @jax.jit(static_argnames="is_monitored")
    def run_step(variables, x, is_monitored):
        monitor = jf.monitor(model, variables, x) if is_monitored else None
        options = {"rngs": {"rounding": KEY}, "rounding_monitor": monitor}
        if model.rules.is_delayed:
            options["scaling_state"] = jf.scaling_state(model, variables, x)
        loss = lambda variables: (model.apply(variables, x, **options) ** 2).mean()
        results = jax.value_and_grad(loss)(variables)
        return results, monitor.read() if is_monitored else None

    expected, _ = run_step(variables, X, is_monitored=False)
    actual, diagnosis = run_step(variables, X, is_monitored=True)
    assert_trees_equal(actual, expected)
    assert diagnosis.names == ("layers_0/kernel", "layers_2/kernel")
    assert diagnosis.measured.all()
    assert "measure_tensor" in run_step.lower(variables, X, is_monitored=True).as_text()
    assert "measure_tensor" not in run_step.lower(variables, X, is_monitored=False).as_text()


def test_monitor_merges_backward_passes_until_read():
    loss, params = jf.transform(compute_loss, UNSCALED_E2M1), {"w": W}
    monitor = jf.monitor(loss, params, X, DY)
    run_step = jax.jit(jax.grad(loss))
    run_step(params, X, DY, rounding_monitor=monitor)
    run_step(params, 8 * X, DY / 4, rounding_monitor=monitor)
    diagnosis = monitor.read()
    assert_unscaled_e2m1_metrics(diagnosis, 0, "activation", np.stack([X, 8 * X]))
    assert_unscaled_e2m1_metrics(diagnosis, 0, "dgrad_gradient", np.stack([DY, DY / 4]))
    assert "no backward pass reported: w" in repr(monitor.read())


def test_stacked_layers_have_separate_rows_and_other_scan_iterations_are_merged():
    def apply_model(params, batches):
        apply_layer = jax.checkpoint(lambda total, w: (total + (batches[0] @ w).sum(), None))
        total, _ = jax.lax.scan(apply_layer, 0.0, params["stack"])
        total += jax.lax.map(lambda x: x @ params["w"], batches).sum()
        total += (params["w"].T @ batches[1].T).sum()
        return total + jax.lax.stop_gradient(X @ params["frozen"]).sum()

    params = {"stack": np.stack([W, 2 * W, 3 * W]), "w": W, "frozen": W}
    batches = np.stack([X, X / 2])
    loss = jf.transform(apply_model, {"stack#1": None, "*": UNSCALED_E2M1})
    diagnosis = jf.diagnose(loss, params, batches)
    assert diagnosis.names == ("stack#0", "stack#2", "w", "w (2)", "frozen")
    for name, operand, x in [
        ("stack#0", "weight", W),
        ("stack#2", "weight", 3 * W),
        ("w", "activation", batches),
        ("w (2)", "activation", batches[1]),
        ("w (2)", "weight", W),
    ]:
        assert_unscaled_e2m1_metrics(diagnosis, diagnosis.names.index(name), operand, x)
    assert diagnosis.measured.all(1).tolist() == [True] * 4 + [False]
    assert np.isnan(diagnosis.sqnr[4]).all()


def test_ragged_dot_padding_is_excluded_and_unquantized_convolution_is_measured():
    def apply_model(params, x):
        y = jax.lax.ragged_dot(x, params["experts"], jnp.int32([7, 33]))
        return y.sum() + jax.lax.conv(x[None], params["conv"], (1,), "SAME").sum()

    # The gradient's blocks make the ragged matmul pad each group to a multiple of 32 rows.
    recipe = jf.Recipe("e2m1:unscaled", gradient="mxfp4")
    loss = jf.transform(apply_model, {"conv": "fp32", "*": recipe})
    kernel = DY.T[..., None]
    diagnosis = jf.diagnose(loss, {"experts": np.stack([W, W]), "conv": kernel}, X)
    assert_unscaled_e2m1_metrics(diagnosis, 0, "activation", X)
    assert diagnosis.amax[1, :3].tolist() == [np.abs(X).max(), np.abs(kernel).max(), 1]


def test_nnx_module_accepts_monitor():
    model = jf.transform(nnx.Linear(48, 4, rngs=nnx.Rngs(0)), UNSCALED_E2M1)

    @nnx.jit
    def run_step(model, x):
        monitor = jf.monitor(model, x)
        nnx.grad(lambda model: model(x, rounding_monitor=monitor).sum())(model)
        return monitor.read()

    assert_unscaled_e2m1_metrics(run_step(model, X), 0, "wgrad_activation", X)


X_WITH_INF = X.copy()
X_WITH_INF[3, 3] = np.inf


@pytest.fixture(scope="module")
def nonfinite_diagnosis():
    """Its x has one Inf, its W is unquantized, and all of its dy underflows."""
    recipe = jf.Recipe("e4m3:unscaled", None, "e4m3:unscaled", wgrad_activation="e2m1")
    return jf.diagnose(jf.transform(compute_loss, recipe), {"w": W}, X_WITH_INF, DY / 1e6)


def test_table_sorts_operands_by_nonfinite_fraction_and_then_sqnr(nonfinite_diagnosis):
    x_underflow = ((X_WITH_INF != 0) & (oracle.round_array(TABLES["e4m3"], X_WITH_INF) == 0)).mean()
    _, *rows = (line.split() for line in nonfinite_diagnosis.table().splitlines())
    # The columns are the operand, sqnr, underflow, saturated and nonfinite.
    assert [[cells[1], *cells[3:7]] for cells in rows] == [
        ["wgrad_activation", "nan", "0", "0", "100.0%"],
        ["activation", "nan", f"{x_underflow:.1%}", "0", "<0.1%"],
        ["dgrad_gradient", "0.0", "100.0%", "0", "0"],
        ["wgrad_gradient", "0.0", "100.0%", "0", "0"],
        ["weight", "inf", "0", "0", "0"],
        ["dgrad_weight", "inf", "0", "0", "0"],
    ]
    assert nonfinite_diagnosis.table(2).endswith("The worst 2 of 6 operands.")
    assert nonfinite_diagnosis.scalars()["w/dgrad_gradient/underflow"] == 1


def test_plots_show_metrics_and_format_range(nonfinite_diagnosis, tmp_path):
    heat_map = nonfinite_diagnosis.plot_heat_map("underflow")
    assert heat_map.axes[0].images[0].get_array()[0, 1:4].tolist() == [0, 100, 0]
    histogram = nonfinite_diagnosis.plot_histogram("w", "dgrad_gradient")
    normal_span, subnormal_span, *bars = histogram.axes[0].patches
    assert (subnormal_span.get_x(), normal_span.get_x()) == (-9, -6)
    assert 2 ** normal_span.get_bbox().x1 == pytest.approx(448)
    assert sum(bar.get_height() for bar in bars if bar.get_x() < -9) == pytest.approx(100)
    # The default plots have NaN metrics, and must still render.
    for figure in (nonfinite_diagnosis.plot_heat_map(), nonfinite_diagnosis.plot_histogram()):
        figure.savefig(tmp_path / "plot.png")


def test_invalid_arguments_raise(nonfinite_diagnosis):
    loss, args = jf.transform(compute_loss, UNSCALED_E2M1), ({"w": W}, X, DY)
    with pytest.raises(ValueError, match="monitor was created for other matmuls or recipes"):
        jf.transform(compute_loss, "bf16")(*args, rounding_monitor=jf.monitor(loss, *args))
    with pytest.raises(TypeError, match=r"rounding_monitor must be a result of jfloat\.monitor"):
        loss(*args, rounding_monitor=True)
    with pytest.raises(ValueError, match="first result must be a scalar float loss"):
        jf.diagnose(jf.transform(lambda w, x: x @ w, UNSCALED_E2M1), W, X)
    with pytest.raises(ValueError, match="unknown matmul 'W'; did you mean w"):
        nonfinite_diagnosis.plot_histogram("W")
