"""The shapes, dtypes and JAX transformations that `matmul` and `dot_general` support."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES
from tests.transforms.helpers import override_cpu_bfloat16_dot

STRAIGHT_THROUGH_AF8 = jf.Recipe("af8", "af8")


@pytest.fixture(
    scope="module", autouse=True, params=[True, False], ids=["bfloat16_dot", "float32_dot"]
)
def _select_cpu_dot(request):
    """Run each test with both of the CPU backend's implementations of a bfloat16 matmul."""
    with override_cpu_bfloat16_dot(request.param):
        yield


def sample_normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def assert_straight_through(quantized, unquantized, x, w):
    """Assert that `quantized` has the value and gradients of `unquantized` at the af8 operands."""
    with jax.default_matmul_precision("highest"):
        rounded = (oracle.round_array(TABLES["af8"], operand) for operand in (x, w))
        expected_y, reference_vjp = jax.vjp(unquantized, *rounded)
        dy = sample_normal(*expected_y.shape)
        expected_results = expected_y, *reference_vjp(dy)
    y, vjp = jax.vjp(quantized, x, w)
    for actual, expected in zip((y, *vjp(dy)), expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((2, 4, 5), (5, 3)),
        ((4, 5), (2, 6, 5, 3)),
        ((5,), (2, 5, 3)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((3, 1, 2, 1, 4, 5), (6, 2, 1, 5, 3)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
    ],
    ids=str,
)
def test_matmul_broadcasts_like_jnp_matmul(x_shape, w_shape):
    assert_straight_through(
        lambda x, w: jf.matmul(x, w, STRAIGHT_THROUGH_AF8),
        jnp.matmul,
        sample_normal(*x_shape),
        sample_normal(*w_shape),
    )


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dimension_numbers"),
    [
        pytest.param((5, 4), (3, 5), (([0], [1]), ([], [])), id="transposed"),
        pytest.param((2, 3, 4), (4, 6, 3), (((1, 2), (2, 0)), ((), ())), id="two_contracting_axes"),
        pytest.param((4, 2, 5), (5, 3, 2), (((2,), (0,)), ((1,), (2,))), id="batch_axis"),
    ],
)
def test_dot_general_supports_any_dimension_numbers(x_shape, w_shape, dimension_numbers):
    assert_straight_through(
        lambda x, w: jf.dot_general(x, w, dimension_numbers, STRAIGHT_THROUGH_AF8),
        lambda x, w: jax.lax.dot_general(x, w, dimension_numbers),
        sample_normal(*x_shape),
        sample_normal(*w_shape),
    )


@pytest.mark.parametrize("transposed", ["none", "x", "w", "xw", "y", "xy", "wy", "xwy"])
def test_transposed_operands_and_result_compile_with_correct_gradients(transposed):
    """XLA folds transposes into a dot, which can leave a bfloat16 dot that has no CPU kernel."""

    def orient_matrix(name, matrix):
        return matrix.T if name in transposed else matrix

    @jax.jit
    def multiply(x, w):
        return orient_matrix("y", jf.matmul(orient_matrix("x", x), orient_matrix("w", w), "bf16"))

    x, w = sample_normal(160, 160), sample_normal(160, 160) / 8
    # The loss multiplies the result by x, so dy is x, and dx has the result as a second term.
    lhs, rhs, dy = (
        orient_matrix(name, matrix.astype(jnp.bfloat16).astype(float))
        for name, matrix in {"x": x, "w": w, "y": x}.items()
    )
    expected_y = orient_matrix("y", lhs @ rhs)
    np.testing.assert_allclose(multiply(x, w), expected_y, atol=1e-4)
    dx, dw = jax.jit(jax.grad(lambda x, w: (multiply(x, w) * x).sum(), (0, 1)))(x, w)
    np.testing.assert_allclose(dx, orient_matrix("x", dy @ rhs.T) + expected_y, atol=1e-3)
    np.testing.assert_allclose(dw, orient_matrix("w", lhs.T @ dy), atol=1e-3)


@pytest.mark.parametrize("in_axes", [(0, None), (2, None), (None, 1), (None, 2), (1, 2)], ids=str)
def test_vmap_supports_any_axis(in_axes):
    shapes = ([48, 64], [64, 40])
    for shape, axis in zip(shapes, in_axes, strict=True):
        if axis is not None:
            shape.insert(axis, 3)
    assert_straight_through(
        jax.jit(jax.vmap(lambda x, w: jf.matmul(x, w, STRAIGHT_THROUGH_AF8), in_axes)),
        jax.vmap(jnp.matmul, in_axes),
        *(sample_normal(*shape) / 4 for shape in shapes),
    )


def test_bfloat16_operands_are_rounded_once_and_summed_in_float32():
    x, w = (jnp.asarray(sample_normal(*shape), jnp.bfloat16) for shape in ((20, 300), (300, 10)))
    quantized_x, quantized_w = (
        np.multiply(*oracle.quantize_per_tensor(TABLES["e4m3"], operand), dtype=float)
        for operand in (x, w)
    )
    y = jf.matmul(x, w, "fp8")
    assert y.dtype == jnp.bfloat16
    np.testing.assert_array_equal(y, (quantized_x @ quantized_w).astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("recipe", "midpoint", "expected"), [("af8", 2.25, 2.5), ("mxfp4", 2.5, 3)]
)
def test_numpy_float64_operand_is_rounded_once(recipe, midpoint, expected):
    x = np.array([[midpoint + 1e-12, 6]])
    assert jf.matmul(x, np.array([[1.0], [0]]), recipe) == expected


@pytest.mark.parametrize(
    ("recipe", "compute_dtype"),
    [("fp32", "f32"), ("tf32", "f32"), ("fp16", "f16"), ("fp8", "bf16")],
)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_matmuls_lower_in_compute_dtype_at_highest_precision(recipe, compute_dtype, platform):
    loss = lambda x, w: jf.matmul(x, w, recipe, key=jax.random.key(0)).sum()
    step, operand = jax.jit(jax.value_and_grad(loss, (0, 1))), sample_normal(8, 8)
    module_text = jax.export.export(step, platforms=[platform])(operand, operand).mlir_module()
    matmuls = re.findall(r"stablehlo\.dot_general.*", module_text)
    assert len(matmuls) == 3
    assert all("[HIGHEST, HIGHEST]" in matmul for matmul in matmuls)
    signature = f"(tensor<8x8x{compute_dtype}>, tensor<8x8x{compute_dtype}>) -> tensor<8x8xf32>"
    assert all(signature in matmul for matmul in matmuls)


@pytest.mark.parametrize("quantizer", ["e4m3", "mxfp4", "nvfp4"])
def test_packed_weight_is_multiplied_in_bfloat16_without_rounding(quantizer):
    multiply = jax.jit(lambda w: jf.matmul(np.eye(32, dtype=np.float32), w, "bf16"))
    typical, huge, nonfinite = (
        jf.quantize(sample_normal(32, 4) * np.float32(factor), quantizer, axis=0)
        for factor in (1, 1e37, np.nan)
    )
    for packed in (typical, huge):
        expected = jf.dequantize(packed)
        np.testing.assert_allclose(multiply(packed), expected, rtol=2**-22, equal_nan=False)
    assert np.isnan(multiply(nonfinite)).all()
    module_text = jax.export.export(multiply, platforms=["cuda"])(typical).mlir_module()
    assert "(tensor<32x32xbf16>, tensor<32x4xbf16>) ->" in module_text


def test_ragged_dot_lowers_with_bfloat16_operands():
    multiply = jf.transform(lambda w, x: jax.lax.ragged_dot(x, w, jnp.array([3, 5])), "e4m3")
    w, x = sample_normal(2, 8, 8), sample_normal(8, 8)
    module_text = jax.export.export(jax.jit(multiply), platforms=["cuda"])(w, x).mlir_module()
    operand_types = re.findall(r"stablehlo\.dot_general.* : \((.*)\) ->", module_text)
    assert {types.count("xbf16>") for types in operand_types} == {2}


def test_checkpoint_policy_can_save_matmul_result():
    def count_forward_matmuls(policy):
        loss = jax.checkpoint(lambda x, w: jnp.sin(jf.matmul(x, w, "bf16")).sum(), policy=policy)
        step = jax.jit(jax.value_and_grad(loss, (0, 1)))
        module_text = step.lower(sample_normal(8, 6), sample_normal(6, 4)).as_text()
        return len(re.findall(r"stablehlo.dot_general.* -> tensor<8x4xf32>", module_text))

    assert count_forward_matmuls(jax.checkpoint_policies.dots_saveable) == 1
    assert count_forward_matmuls(jax.checkpoint_policies.nothing_saveable) == 2


def test_shape_mismatch_error_names_both_shapes():
    with pytest.raises(ValueError, match=r"must have shapes .*; got \(2, 3\) and \(4, 5\)"):
        jf.matmul(sample_normal(2, 3), sample_normal(4, 5), "fp8")


def test_single_unsigned_quantizer_raises_for_concrete_negative_operand():
    ones, signed, recipe = jnp.ones(2), jnp.float32([1, -1]), "uint4:unscaled"
    with pytest.raises(ValueError, match=r"argument weight can be negative, .* zero point"):
        jf.matmul([[1, 1]], [[1], [-1]], recipe)
    with pytest.raises(ValueError, match="argument x can be negative"):
        jax.jit(lambda w: jf.dot_general(signed, w, (((0,), (0,)), ((), ())), recipe))(ones)
    assert jax.jit(lambda x: jf.matmul(x, ones, recipe))(ones) == 2
    assert jf.matmul(signed, ones, jf.Recipe(activation=recipe)) == 1
