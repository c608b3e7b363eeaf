import jax
import jax.numpy as jnp
import optax
import pytest

from jfloat.optim.state_analysis import ANY_DIVISOR, Usage, find_moments, infer_usages
from tests.optim.helpers import allow_dtype_promotion

# An optimizer, the moments that it divides by, and its other moments.
OPTIMIZERS = {
    "lamb": (optax.lamb(0.1), {"nu"}, {"mu"}),
    "multi_steps_amsgrad": (optax.MultiSteps(optax.amsgrad(0.1), 2), {"nu", "nu_max"}, {"mu"}),
    "adabelief": (optax.adabelief(0.1), {"nu"}, {"mu"}),
    "adamax": (optax.adamax(0.1), {"nu"}, {"mu"}),
    "yogi": (optax.yogi(0.1), {"nu"}, {"mu"}),
    "radam": (optax.radam(0.1), {"nu"}, {"mu"}),
    "adadelta": (optax.adadelta(0.1), {"e_g"}, {"e_x"}),
    "adagrad": (optax.adagrad(0.1), {"sum_of_squares"}, set()),
    "adafactor": (
        optax.adafactor(0.1, min_dim_size_to_factor=4, momentum=0.9),
        {"v_row", "v_col"},
        {"ema"},
    ),
    "rmsprop": (optax.rmsprop(0.1, momentum=0.9), {"nu"}, {"trace"}),
    "lion": (optax.lion(0.1), set(), {"mu"}),
    "muon": (optax.contrib.muon(0.1), set(), {"mu"}),
    "clipped_sgd": (
        optax.chain(optax.sgd(0.1, 0.9), optax.clip_by_global_norm(1)),
        set(),
        {"trace"},
    ),
}


def list_moment_usages(optimizer):
    """Return the field name and the usage of each moment in the state of `optimizer`."""
    params = {"w": jnp.ones((8, 32))}
    state = jax.eval_shape(optimizer.init, params)
    update = jax.make_jaxpr(lambda state: optimizer.update(params, state, params))(state)
    key_paths = [key_path for key_path, _ in jax.tree.leaves_with_path(state)]
    usages = infer_usages(update.jaxpr)
    return [(key_paths[index][-2].name, usages[index]) for index in find_moments(optimizer, params)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_divisors_are_distinguished_from_other_moments(name):
    optimizer, expected_divisors, expected_others = OPTIMIZERS[name]
    usages = list_moment_usages(allow_dtype_promotion(optimizer))
    assert {field for field, usage in usages if usage & ANY_DIVISOR} == expected_divisors
    assert {field for field, usage in usages if usage == Usage.NONE} == expected_others


@pytest.mark.parametrize(
    ("compute_divisor", "expected_mu_usage"),
    [
        (lambda mu, nu: jnp.sqrt(jnp.abs(nu)) * jnp.abs(mu).sum(), Usage.NONE),
        (lambda mu, nu: (nu - 0.999 * mu * mu) ** 0.5, Usage.SUBTRAHEND),
        (lambda mu, nu: -(mu**2.0) + nu, Usage.SUBTRAHEND),
    ],
    ids=["l1_norm", "subtracted_square", "negated_square"],
)
def test_usages_are_inferred_from_custom_update(compute_divisor, expected_mu_usage):
    moment = jnp.ones(2)
    update = jax.make_jaxpr(lambda mu, nu: mu**1.5 / compute_divisor(mu, nu))(moment, moment)
    assert infer_usages(update.jaxpr) == [expected_mu_usage, Usage.DIVISOR]
