"""A contraction that cannot be rewritten is listed, and needs a rule that exempts it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.experimental.ode import odeint
from jax.extend import core

import jfloat as jf
from tests.transforms.helpers import W, X, assert_trees_close

SPARSE_X = sparse.BCOO.fromdense(X)
EXPORTED = jax.export.export(jax.jit(jnp.matmul))(X, W)
EXPORTED_WITH_WEIGHT = jax.export.export(jax.jit(lambda x: x @ W))(X)

user_matmul = core.Primitive("user_matmul")
user_matmul.def_impl(jnp.matmul)
user_matmul.def_abstract_eval(lambda x, w: x)

# Each has its weight, a function that equals X @ W, and the name of its row.
CONTRACTIONS = {
    "sparse_input": (W, lambda x, w: SPARSE_X @ w, "w"),
    "bcoo_weight": (sparse.BCOO.fromdense(W), lambda x, w: x @ w, "w/0"),
    "bcsr_weight": (sparse.BCSR.fromdense(W.T), lambda x, w: (w @ x.T).T, "w/0"),
    "exported": (W, EXPORTED.call, "w"),
    "exported_with_weight": (W, lambda x, w: EXPORTED_WITH_WEIGHT.call(x), "@first:0"),
    "callback": (W, lambda x, w: jax.pure_callback(np.matmul, x, x, w), "w"),
    "user_primitive": (W, user_matmul.bind, "w"),
    "scaled_sum": (W, lambda x, w: (x[..., None] * w[None] * 2 / 2).sum(1), "w"),
    "multiply_and_sum": (W, lambda x, w: (x[..., None] * w[None]).sum(1), "w"),
}


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_contraction_raises_until_rule_exempts_it_and_is_then_listed(name):
    w, multiply, row_name = CONTRACTIONS[name]

    def apply_model(params, x):
        return multiply(x @ params["first"], params["w"])

    params = {"first": jnp.eye(40), "w": w}
    with pytest.raises((NotImplementedError, ValueError), match="cannot be quantized") as error:
        jf.transform(apply_model, "fp32")(params, X)
    assert f"{{{row_name!r}: None}}" in str(error.value)
    transformed = jf.transform(apply_model, {row_name: None, "*": "fp32"})
    assert_trees_close(transformed(params, X), X @ W)
    rows = [(row.name, row.share) for row in jf.audit(transformed, params, X)]
    assert rows == [("first", 0.5), (row_name, 0.5)]


def test_callback_and_sum_that_are_not_layers_are_not_listed():
    def apply_model(params, x):
        jax.debug.callback(lambda *_: None, params["w"], x)
        hidden = jax.pure_callback(np.sin, x, x) @ params["w"]
        return (hidden * params["w"][:1]).sum(1), (params["w"] * params["w"]).sum(0)

    assert [row.name for row in jf.audit(jf.transform(apply_model, "fp8"), {"w": W}, X)] == ["w"]


def test_ode_solver_error_names_its_custom_derivative():
    def solve(params, x):
        return odeint(lambda y, _, w: jnp.tanh(y @ w), x, jnp.arange(2.0), params["w"])

    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        pytest.raises(NotImplementedError, match="in one function with a custom derivative"),
    ):
        jf.audit(jf.transform(solve, "bf16"), {"w": W}, X)
