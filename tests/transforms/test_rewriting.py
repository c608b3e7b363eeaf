"""Rewrites inside branches, loops and calls."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jfloat as jf
from jfloat.interpreter import bind_equation
from jfloat.jaxpr_utils import get_bodies
from jfloat.transforms.rewriting import Context, evaluate_with_rewrites
from tests import oracle
from tests.oracle import TABLES
from tests.transforms.helpers import (
    KEY,
    PARAMS,
    RECIPE,
    STOCHASTIC_RECIPE,
    W,
    X,
    assert_trees_close,
    compute_loss_and_gradients,
    quantized_matmul,
    sample_normal,
)


@dataclass(frozen=True)
class RoundResultToBfloat16:
    """A `Rewrite` for any equation that has float results."""

    def apply(self, eqn, seed, inputs, operands):
        return [jf.round(result, "bf16") for result in bind_equation(eqn, operands)]


def find_addresses(jaxpr, primitive_name):
    for eqn_index, eqn in enumerate(jaxpr.eqns):
        if eqn.primitive.name == primitive_name:
            yield (eqn_index,)
        for body_index, body in enumerate(get_bodies(eqn)):
            for address in find_addresses(body.jaxpr, primitive_name):
                yield eqn_index, body_index, *address


NESTED_SINES = {
    "scan": lambda x: lax.map(lax.sin, x),
    "cond": lambda x: lax.cond(x.sum() > 0, lax.sin, lax.cos, x),
    "jit": jax.jit(lax.sin),
    "jit_in_cond_in_scan": lambda x: lax.map(
        lambda element: lax.cond(element > 0, jax.jit(lax.sin), lax.cos, element), x
    ),
}


@pytest.mark.parametrize("name", NESTED_SINES)
def test_non_matmul_rewrite_applies_only_at_its_nested_address(name):
    x = np.float32([0.25, 1, 2, 4])
    jaxpr = jax.make_jaxpr(lambda x: (NESTED_SINES[name](x), lax.sin(x)))(x)
    nested_address, _ = find_addresses(jaxpr, "sin")
    rewrites = ((nested_address, RoundResultToBfloat16()),)
    rewritten, unchanged = evaluate_with_rewrites(jaxpr, rewrites, Context(None, [None]), [x])
    np.testing.assert_array_equal(rewritten, oracle.round_array(TABLES["bf16"], np.sin(x)))
    np.testing.assert_allclose(unchanged, np.sin(x), rtol=1e-6)


@pytest.mark.parametrize("branch_index", [0, 1, 2])
def test_each_switch_branch_gets_its_own_recipe(branch_index):
    def apply_model(params, x, first_dot=jnp.matmul, second_dot=jnp.matmul):
        branches = [
            lambda: first_dot(x, params["w"]),
            lambda: x,
            lambda: second_dot(x, params["stack"][0]),
        ]
        return lax.switch(jnp.int32(branch_index), branches)

    bf16_matmul = functools.partial(jf.matmul, recipe="bf16")
    reference = functools.partial(apply_model, first_dot=quantized_matmul, second_dot=bf16_matmul)
    transformed = jf.transform(apply_model, {"w": RECIPE, "stack": "bf16"})
    assert_trees_close(
        compute_loss_and_gradients(transformed, PARAMS, X),
        compute_loss_and_gradients(reference, PARAMS, X),
    )


def test_weights_are_identified_in_cond_with_batched_predicate():
    def apply_model(params, x, dot=jnp.matmul):
        def apply_to_row(row):
            return lax.cond(
                row[0] > 0, lambda: dot(row, params["w"]), lambda: dot(row, params["stack"][0])
            )

        return jax.vmap(apply_to_row)(jnp.tanh(dot(x, params["w"])))

    transformed = jf.transform(apply_model, RECIPE)
    assert [row.name for row in jf.audit(transformed, PARAMS, X)] == ["w", "stack", "w"]
    assert_trees_close(transformed(PARAMS, X), apply_model(PARAMS, X, quantized_matmul))


def test_platform_dependent_lowers_only_branch_of_target_platform():
    def apply_model(w, x):
        multiply = lambda: x @ w
        return lax.platform_dependent(cpu=multiply, cuda=multiply, default=lambda: jnp.cos(x @ w))

    transformed = jax.jit(jf.transform(apply_model, RECIPE))
    assert_trees_close(transformed(W, X), quantized_matmul(X, W))
    assert "cosine" not in transformed.lower(W, X).as_text()


def test_while_loop_body_is_quantized():
    def apply_model(params, x, dot=jnp.matmul):
        def run_iteration(carry):
            index, hidden = carry
            return index + 1, dot(hidden, params["w"])

        return lax.while_loop(lambda carry: carry[0] < 3, run_iteration, (0, x))[1]

    expected = apply_model(PARAMS, X, quantized_matmul)
    assert_trees_close(jf.transform(apply_model, RECIPE)(PARAMS, X), expected)


def test_while_loop_condition_is_quantized():
    def count_iterations(w, x):
        should_continue = lambda count: (x @ w * count.astype(jnp.float32)).sum() < 10.5
        return lax.while_loop(should_continue, lambda count: count + 1, 0)

    w, x = jnp.full((1, 1), 1.1), jnp.ones((1, 1))
    assert count_iterations(w, x) == 10
    # af8 rounds 1.1 to 1, so the loop exceeds 10.5 one iteration later.
    assert jf.transform(count_iterations, "af8")(w, x) == 11


def test_while_loop_iterations_use_independent_random_bits():
    def multiply_twice(w, x):
        def run_iteration(carry):
            index, results = carry
            return index + 1, results.at[index].set(x @ w)

        initial = 0, jnp.zeros((2, 64, 64))
        return lax.while_loop(lambda carry: carry[0] < 2, run_iteration, initial)[1]

    transformed = jf.transform(multiply_twice, STOCHASTIC_RECIPE)
    first, second = transformed(jnp.eye(64), jnp.full((64, 64), 5.0), rounding_key=KEY)
    assert 0.45 < (first == second).mean() < 0.55


def test_three_operand_einsum_is_quantized_as_two_matmuls():
    model = lambda params, x: jnp.einsum("mk,kr,rn->mn", x, params["a"], params["b"])
    reference = lambda params, x: quantized_matmul(quantized_matmul(x, params["a"]), params["b"])
    assert_trees_close(
        compute_loss_and_gradients(jf.transform(model, RECIPE), PARAMS, X),
        compute_loss_and_gradients(reference, PARAMS, X),
    )


def test_layer_rules_select_recipe_for_each_scan_iteration():
    def apply_model(params, x):
        apply_layer = lambda hidden, w: (jnp.tanh(hidden @ w), None)
        return lax.scan(apply_layer, x, params["stack"], reverse=True)[0]

    def apply_reference(params, x):
        for index, recipe in ((3, "bf16"), (2, RECIPE), (1, RECIPE), (0, "fp32")):
            x = jnp.tanh(jf.matmul(x, params["stack"][index], recipe))
        return x

    params = {"stack": sample_normal(4, 40, 40) / 6}
    transformed = jf.transform(apply_model, {"*#0": None, "stack#3": "bf16", "*": RECIPE})
    assert_trees_close(
        compute_loss_and_gradients(transformed, params, X),
        compute_loss_and_gradients(apply_reference, params, X),
    )
    flop_fractions = [(row.name, row.share) for row in jf.audit(transformed, params, X)]
    assert flop_fractions == [("stack#0", 0.25), ("stack#1-2", 0.5), ("stack#3", 0.25)]
    for glob in ("*#4", "*3"):
        with pytest.raises(ValueError, match="matches no matmul"):
            jf.transform(apply_model, {glob: None, "*": "fp8"})(params, X)
