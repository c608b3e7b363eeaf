"""A quantized convolution is the quantized matmul of its patches with its kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfloat as jf
from tests import oracle
from tests.oracle import TABLES
from tests.transforms.helpers import (
    RECIPE,
    assert_trees_close,
    compute_loss_and_gradients,
    sample_normal,
)

NWC, NHWC = ("NWC", "WIO", "NWC"), ("NHWC", "HWIO", "NHWC")
# The shapes of the input and the kernel, the strides, the padding and any other arguments.
CONVOLUTIONS = {
    "strided": ((2, 9, 8, 3), (3, 2, 3, 4), (2, 3), "SAME", {"dimension_numbers": NHWC}),
    "negative_padding_and_dilation": (
        (2, 3, 9, 8),
        (4, 3, 2, 3),
        (1, 2),
        [(-1, 2), (3, 0)],
        {"rhs_dilation": (3, 2)},
    ),
    "feature_groups": ((2, 6, 7), (9, 2, 3), (1,), "VALID", {"feature_group_count": 3}),
    "depthwise": (
        (1, 5, 5, 4),
        (3, 3, 1, 4),
        (1, 1),
        "SAME",
        {"dimension_numbers": NHWC, "feature_group_count": 4},
    ),
    "transposed": ((2, 3, 4, 5), (2, 3, 3, 3), (1, 1), [(2, 1), (1, 2)], {"lhs_dilation": (2, 3)}),
    "batch_groups": ((4, 2, 6), (6, 2, 3), (2,), "SAME", {"batch_group_count": 2}),
    "three_spatial_axes": (
        (4, 3, 2, 2, 3),
        (2, 2, 2, 3, 1),
        (1, 1, 2),
        "SAME",
        {"dimension_numbers": ("WHNCD", "OIDWH", "CWNHD")},
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_value_and_gradients_match_convolution_of_rounded_operands(name):
    x_shape, w_shape, strides, padding, options = CONVOLUTIONS[name]

    def convolve(w, x):
        return lax.conv_general_dilated(x, w, strides, padding, precision="highest", **options)

    def round_to_format(format_name, tensor):
        return oracle.round_array(TABLES[format_name], tensor)

    w, x = sample_normal(*w_shape), sample_normal(*x_shape)
    recipe = jf.Recipe("af8", "e3m2:unscaled", "e4m3:unscaled")
    y, vjp = jax.vjp(jf.transform(convolve, recipe), w, x)
    expected_y, reference_vjp = jax.vjp(
        convolve, round_to_format("e3m2", w), round_to_format("af8", x)
    )
    dy = sample_normal(*y.shape, seed=1)
    assert_trees_close((y, vjp(dy)), (expected_y, reference_vjp(round_to_format("e4m3", dy))))
    assert_trees_close(jf.transform(convolve, "fp32")(w, x), convolve(w, x))


def test_blocks_run_along_channels_and_then_kernel_positions():
    x, w = np.asarray(sample_normal(1, 6, 20)), np.asarray(sample_normal(3, 20, 5))
    convolve = lambda w, x: lax.conv_general_dilated(x, w, (1,), "VALID", dimension_numbers=NWC)
    patches = np.stack([x[0, start : start + 3].ravel() for start in range(4)])
    expected = oracle.fake_quantize_mx(TABLES["e4m3"], patches) @ oracle.fake_quantize_mx(
        TABLES["e2m1"], w.reshape(60, 5), 0
    )
    assert_trees_close(jf.transform(convolve, RECIPE)(w, x)[0], expected)


@pytest.mark.parametrize(
    ("recipe", "stride"),
    [
        pytest.param(jf.Recipe("e2m1", "e4m3", "e5m2"), 1, id="per_tensor"),
        pytest.param(jf.Recipe("e2m1", "e4m3", "e5m2"), 4, id="outlier_in_no_patch"),
        pytest.param(jf.Recipe("e2m1", "e4m3", "e5m2", hadamard=True), 2, id="hadamard"),
        pytest.param(jf.Recipe("e2m1:mx4", "e2m1:mx4", "e4m3:mx4"), 2, id="requantized_blocks"),
        pytest.param(jf.Recipe("e2m1:mx4", "e2m1:mx4"), 1, id="reused_blocks"),
        pytest.param(jf.Recipe("e2m1:mx2x4", "e4m3", "e5m2"), 1, id="2d_blocks"),
        pytest.param(jf.Recipe("int4:channel", "e4m3", "e5m2"), 1, id="per_channel"),
    ],
)
def test_value_and_gradients_match_matmul_of_explicit_patches(recipe, stride):
    x, w = sample_normal(2, 10, 8).at[0, 2, 0].set(30), sample_normal(3, 8, 5)

    def multiply_patches(w, x):
        x = jnp.pad(x, [(0, 0), (1, 1), (0, 0)])
        patches = [x[:, start : start + 3].reshape(2, 24) for start in range(0, 10, stride)]
        return jf.matmul(jnp.stack(patches, 1), w.reshape(24, 5), recipe)

    def convolve(w, x):
        return lax.conv_general_dilated(x, w, (stride,), [(1, 1)], dimension_numbers=NWC)

    assert_trees_close(
        compute_loss_and_gradients(jf.transform(convolve, recipe), w, x),
        compute_loss_and_gradients(multiply_patches, w, x),
    )
