"""Accumulators in a recipe, where they sum the forward, dgrad and wgrad matmuls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jfloat as jf
from tests import oracle
from tests.accumulators.reference import compute_exact_dot, compute_matmul, create_aligned_dot
from tests.oracle import INF, NAN, TABLES, assert_bits_equal

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, W, DY = (np.float32(RNG.normal(size=shape) ** 3) for shape in [(9, 11), (11, 10), (9, 10)])
# With so few bits, a sum depends on the order and the grouping of its products.
TENSOR_CORE = jf.TensorCore(products=2, fraction_bits=4, output_bits=4)
FORWARD_FORMATS, DGRAD_FORMATS, WGRAD_FORMATS = ("e4m3", "e4m3"), ("e5m2", "e4m3"), ("e4m3", "e5m2")


def simulate_tensor_core(a, b, formats):
    return compute_matmul(create_aligned_dot(formats, 2, 4, 4, -133), a, b)


def quantize_tiles(x, format, tile_shape):
    """Return the elements of a matrix under float32 tile scales, and the scale of each element."""
    elements, scales = np.empty_like(x), np.empty_like(x)
    for tile in oracle.iterate_tiles(x.shape, dict(enumerate(tile_shape))):
        elements[tile], scales[tile] = oracle.quantize_per_tensor(TABLES[format], x[tile])
    return elements, scales


def quantize_mx(x, format, block_length):
    """Return the elements of a matrix under MX block scales, and the scale of each element."""
    table, scales = TABLES[format], np.empty_like(x)
    for block in oracle.iterate_tiles(x.shape, {1: block_length}):
        scales[block] = float(
            oracle.compute_mx_scale(table, float(np.abs(x[block]).max()), "floor")
        )
    return oracle.round_array(table, x / scales, overflow="saturate"), scales


def simulate_scaled_matmul(lhs, rhs, formats, block_length):
    """Sum each block on the tensor core, and scale it. The operands are [M, K] and [N, K]."""
    (a, a_scales), (b, b_scales) = lhs, rhs
    sums = np.float32(0)
    for start in range(0, a.shape[1], block_length):
        block = slice(start, start + block_length)
        partial_sums = simulate_tensor_core(a[:, block], b[:, block].T, formats)
        sums = sums + partial_sums * a_scales[:, start, None] * b_scales[:, start]
    return sums


def run_forward_and_backward(function, x=X, w=W, dy=DY):
    """Return y, dx and dw."""
    y, vjp = jax.vjp(function, x, w)
    return y, *vjp(dy)


@pytest.mark.parametrize(
    ("scaling", "tile_shape"),
    [("tensor", (99, 99)), ("channel", (1, 99)), ("block4", (1, 4)), ("block4x4", (4, 4))],
)
def test_all_three_matmuls_sum_elements_before_applying_scales(scaling, tile_shape):
    recipe = jf.Recipe(f"e4m3:{scaling}", f"e4m3:{scaling}", f"e5m2:{scaling}", TENSOR_CORE)

    def compute_expected(a, b, formats):
        lhs = quantize_tiles(a, formats[0], tile_shape)
        rhs = quantize_tiles(b, formats[1], tile_shape)
        return simulate_scaled_matmul(lhs, rhs, formats, tile_shape[1])

    y, dx, dw = run_forward_and_backward(lambda x, w: jf.matmul(x, w, recipe))
    assert_bits_equal(y, compute_expected(X, W.T, FORWARD_FORMATS))
    assert_bits_equal(dx, compute_expected(DY, W, DGRAD_FORMATS))
    assert_bits_equal(dw, compute_expected(X.T, DY.T, WGRAD_FORMATS))


def test_accumulator_applies_to_linen_module_lhs_weight_batched_matmul_and_vmap():
    recipe = jf.Recipe("e4m3:unscaled", "e4m3:unscaled", "e5m2:unscaled", TENSOR_CORE)
    dense = jf.transform(nn.Dense(10, use_bias=False), recipe)
    multiply_transposed = jf.transform(lambda w, x: (w.T @ x.T).T, recipe)
    functions = [
        lambda x, w: dense.apply({"params": {"kernel": w}}, x),
        lambda x, w: multiply_transposed(w, x),
        lambda x, w: jf.matmul(jnp.stack([X, x]), jnp.stack([-W, w]), recipe)[1],
        lambda x, w: jax.vmap(lambda x: jf.matmul(x, w, recipe))(jnp.stack([x, -X]))[0],
    ]
    x, w = oracle.round_array(TABLES["e4m3"], X), oracle.round_array(TABLES["e4m3"], W)
    dy = oracle.round_array(TABLES["e5m2"], DY)
    expected = (
        simulate_tensor_core(x, w, FORWARD_FORMATS),
        simulate_tensor_core(dy, w.T, DGRAD_FORMATS),
        simulate_tensor_core(x.T, dy, WGRAD_FORMATS),
    )
    for function in functions:
        actual = jax.jit(run_forward_and_backward, static_argnums=0)(function)
        jax.tree.map(assert_bits_equal, actual, expected)


def test_ragged_dot_accumulates_each_group_separately():
    recipe = jf.Recipe("e4m3:mx2", "e4m3:unscaled", "e5m2:mx2", TENSOR_CORE)
    group_sizes, weights = jnp.int32([3, 0, 5]), np.stack([W, W, W[::-1]])
    ragged_dot = jf.transform(lambda w, x: jax.lax.ragged_dot(x, w, group_sizes), recipe)
    y, dx, dw = run_forward_and_backward(lambda x, w: ragged_dot(w, x), X, weights)
    for group, rows in ((0, slice(0, 3)), (2, slice(3, 8))):
        w, ones = oracle.round_array(TABLES["e4m3"], weights[group]), np.ones_like(W)
        x, dy = X[rows], DY[rows]
        for actual, lhs, rhs, formats in [
            (y[rows], quantize_mx(x, "e4m3", 2), (w.T, ones.T), FORWARD_FORMATS),
            (dx[rows], quantize_mx(dy, "e5m2", 2), (w, ones), DGRAD_FORMATS),
            (dw[group], quantize_mx(x.T, "e4m3", 2), quantize_mx(dy.T, "e5m2", 2), WGRAD_FORMATS),
        ]:
            assert_bits_equal(actual, simulate_scaled_matmul(lhs, rhs, formats, 2))
    # Row 8 is in no group, and group 1 has no rows.
    assert not any(result.any() for result in (y[8], dx[8], dw[1]))


def test_exact_accumulator_rounds_once_across_blocks_and_accepts_unquantized_operands():
    x = np.ldexp(X, np.random.default_rng(1).integers(-30, 30, X.shape))
    recipe = jf.Recipe("e2m1:mx4", None, None, "exact", "requantize")
    y, dx, _ = run_forward_and_backward(lambda x, w: jf.matmul(x, w, recipe), x)
    assert_bits_equal(
        y, compute_matmul(compute_exact_dot, oracle.fake_quantize_mx(TABLES["e2m1"], x, size=4), W)
    )
    assert_bits_equal(dx, compute_matmul(compute_exact_dot, DY, W.T))


def test_exact_accumulator_applies_float32_scales_without_rounding():
    a, b = (np.multiply(*quantize_tiles(x, "e4m3", (1, 4)), dtype=float) for x in (X, W.T))
    recipe = jf.Recipe("e4m3:block4", "e4m3:block4", None, "exact")
    assert_bits_equal(jf.matmul(X, W, recipe), compute_matmul(compute_exact_dot, a, b.T))


def test_accumulator_sums_gradient_of_broadcast_weight():
    x, recipe = jnp.ones((300, 2, 1, 1)), jf.Recipe(accumulator="bf16")
    dw = jax.grad(lambda w: jf.matmul(x, w, recipe).sum())(jnp.ones((1, 2, 1, 1)))
    assert (dw == 256).all()  # In bfloat16, 256 + 1 rounds to 256.


def test_accumulator_sums_weight_gradient_over_vmap():
    recipe, x, w = jf.Recipe(accumulator="bf16"), jnp.ones((1024, 1)), jnp.ones((1, 1))
    layer = jf.transform(lambda w, x: x @ w, recipe)
    assert jax.grad(lambda w: jax.vmap(layer, (None, 0))(w, x).sum())(w) == 256
    per_example = jax.vmap(jax.grad(lambda w, x: layer(w, x).sum()), (None, 0))(w, x)
    assert per_example.tolist() == [[[1]]] * 1024


def test_gradient_of_shared_operand_is_one_matmul_over_nested_vmaps():
    recipe = jf.Recipe("e4m3:block4", "e4m3:block4", "e5m2:block4", TENSOR_CORE)

    def compute_expected(a, b, formats):
        lhs, rhs = quantize_tiles(a, formats[0], (1, 4)), quantize_tiles(b, formats[1], (1, 4))
        return simulate_scaled_matmul(lhs, rhs, formats, 4)

    def multiply_rows(x, w):
        multiply = jax.vmap(jax.vmap(lambda row: jf.matmul(row, w, recipe)))
        return multiply(x.reshape(3, 3, 11)).reshape(9, 10)

    def multiply_columns(x, w):
        multiply = jax.vmap(lambda columns: jf.matmul(x, columns, recipe), 1, 1)
        return multiply(w.reshape(11, 2, 5)).reshape(9, 10)

    run = jax.jit(run_forward_and_backward, static_argnums=0)
    assert_bits_equal(run(multiply_rows)[2], compute_expected(X.T, DY.T, WGRAD_FORMATS))
    assert_bits_equal(run(multiply_columns)[1], compute_expected(DY, W, DGRAD_FORMATS))


def test_vmap_with_split_keys_keeps_accumulator_sum():
    recipe = jf.Recipe(gradient="e5m2:unscaled:stochastic", accumulator="bf16")
    multiply = jax.vmap(lambda w, x, key: jf.matmul(x, w, recipe, key=key), (None, 0, 0))
    x, keys = jnp.ones((300, 1)), jax.random.split(KEY, 300)
    assert jax.grad(lambda w: multiply(w, x, keys).sum())(jnp.ones((1, 1))) == 256


def test_vmap_raises_if_reused_operands_have_scale_per_example():
    recipe = jf.Recipe("e4m3", "e4m3", accumulator="exact")
    loss = lambda w: jax.vmap(lambda row: jf.matmul(row, w, recipe))(X).sum()
    with pytest.raises(NotImplementedError, match="each example has its own quantized activation"):
        jax.eval_shape(jax.grad(loss), W)


def test_vmap_raises_if_custom_derivative_sums_shared_weight_gradient():
    multiply = jax.custom_vjp(lambda w, x: x @ w)
    multiply.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, dy: (r[1].T @ dy, dy @ r[0].T))
    layer = jf.transform(multiply, jf.Recipe(accumulator="bf16"))
    w, x = jnp.ones((1, 1)), jnp.ones((2, 300, 1))
    compute_gradient = jax.grad(lambda w, x: layer(w, x).sum())
    assert jax.vmap(compute_gradient, (None, 0))(w, x).ravel().tolist() == [256, 256]
    with pytest.raises(NotImplementedError, match="in a function with a custom derivative"):
        jax.grad(lambda w: jax.vmap(layer, (None, 0))(w, x).sum())(w)


@pytest.mark.parametrize(
    "order", ["vmap cond transform", "vmap transform cond", "transform vmap cond"]
)
@pytest.mark.parametrize("is_scanned", [False, True])
def test_vmap_raises_if_per_example_cond_copies_shared_weight(order, is_scanned):
    def create_loss(get_predicate):
        wrappers = {
            "vmap": lambda f: jax.vmap(f, (None, 0)),
            "cond": lambda f: (
                lambda w, x: jax.lax.cond(get_predicate(w, x), f, lambda w, x: x, w, x)
            ),
            "transform": lambda f: jf.transform(f, jf.Recipe(accumulator="bf16")),
        }

        def function(w, x):
            if is_scanned:
                return jax.lax.scan(lambda x, _: (x @ w, None), x, length=1)[0]
            return x @ w

        for name in reversed(order.split()):
            function = wrappers[name](function)
        return lambda w: function(w, jnp.ones((300, 1))).sum()

    per_example_loss, w = create_loss(lambda w, x: x[0] > 0), jnp.ones((1, 1))
    assert per_example_loss(w) == 300
    with pytest.raises(NotImplementedError, match=r"over the examples of a vmap, because .*a cond"):
        jax.eval_shape(jax.grad(per_example_loss), w)
    assert jax.jit(jax.grad(create_loss(lambda w, x: w[0, 0] > 0)))(w) == 256


def test_vmap_raises_for_matmul_in_per_example_cond():
    def compute_loss(w):
        multiply = lambda x: jf.matmul(x, w, jf.Recipe(accumulator="bf16"))
        select = lambda x: jax.lax.cond(x[0] > 0, multiply, lambda x: x, x)
        return jax.vmap(select)(jnp.ones((300, 1))).sum()

    with pytest.raises(NotImplementedError, match="predicate differs between them"):
        jax.eval_shape(jax.grad(compute_loss), jnp.ones((1, 1)))


def test_per_example_gradient_through_cond_uses_accumulator():
    def compute_loss(w, x):
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x).sum()

    compute_gradient = jax.grad(jf.transform(compute_loss, jf.Recipe(accumulator="bf16")))
    x = jnp.stack([jnp.ones((300, 1)), -jnp.ones((300, 1))])
    assert jax.vmap(compute_gradient, (None, 0))(jnp.ones((1, 1)), x).ravel().tolist() == [256, 0]


def test_stochastic_accumulator_needs_key_and_uses_independent_bits_in_each_matmul():
    recipe, ones = jf.Recipe(accumulator="e5m2:stochastic"), jnp.ones((40, 40))
    with pytest.raises(ValueError, match=r"forward \(e5m2:stochastic\) needs a key"):
        jf.matmul(ones, ones, recipe)
    results = run_forward_and_backward(
        lambda x, w: jf.matmul(x, w, recipe, key=KEY), ones, ones, ones
    )
    assert np.mean(results, (1, 2)) == pytest.approx(40, abs=1.5)
    assert np.abs(np.corrcoef(np.reshape(results, (3, -1))) - np.eye(3)).max() < 0.1


def test_nonfinite_input_gives_nan_and_empty_operands_give_zeros():
    recipe, x = jf.as_recipe("mxfp8").replace(accumulator="h100"), np.ones((2, 40), np.float32)
    x[1, 35] = INF
    assert_bits_equal(jf.matmul(x, np.ones((40, 1)), recipe), [[40], [NAN]])
    assert_bits_equal(jf.matmul(np.ones((2, 0)), np.ones((0, 3)), recipe), np.zeros((2, 3)))


def test_operands_that_accumulator_does_not_support_raise():
    with pytest.raises(ValueError, match=r"forward matmul, the h100 model .*; got bf16 and nf4"):
        jf.Recipe("bf16", "nf4", accumulator="h100")
    with pytest.raises(ValueError, match=r"dgrad matmul, the h100 model .*; got bf16 and e4m3"):
        jf.Recipe("e4m3", "e4m3", "bf16", "h100")
    with pytest.raises(ValueError, match=r"dgrad matmul reuses mxfp8, .* backward='requantize'"):
        jf.Recipe("mxfp8", "mxfp8", "mxfp8", "h100", "reuse")
    forward_only = jf.Recipe("e4m3", "e4m3", accumulator="h100")
    with pytest.raises(ValueError, match="An operand without a quantizer is fp32"):
        jax.eval_shape(jax.grad(lambda w: jf.matmul(X, w, forward_only).sum()), W)
    with pytest.raises(ValueError, match=r"must divide the others; got \[4, 6\]"):
        jf.Recipe("e4m3:block4", "e4m3", accumulator="h100:promote6")
    with pytest.raises(NotImplementedError, match="accumulator does not support a packed weight"):
        jf.matmul(X, jf.quantize(W, "e4m3"), forward_only)


def test_recipe_name_includes_accumulator():
    assert jf.as_recipe("fp8").replace(accumulator="h100").name == "fp8; summed by h100"
