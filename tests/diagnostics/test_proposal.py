import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jfloat as jf
from jfloat.diagnostics.proposal import solve_knapsack
from jfloat.lm.llama import Llama, LlamaConfig
from jfloat.lm.text import Corpus, python_documentation
from jfloat.lm.training import Settings, create_train_step, initialize_training
from tests.diagnostics.helpers import MXFP4_WEIGHTS, MXFP8_WEIGHTS, PARAMS, W, X, compute_losses


def test_most_sensitive_weights_get_more_bits_and_other_rules_are_preserved():
    loss = jf.transform(compute_losses, {"head": None, "*": "fp8_delayed", "@*": "bf16"})
    rules = jf.propose_rules(loss, [MXFP4_WEIGHTS, MXFP8_WEIGHTS, None], 6.25, PARAMS, X)
    assert rules.bits == 6.25
    rows = jf.audit(jf.transform(compute_losses, rules), PARAMS, X)
    assert [(row.name, row.recipe) for row in rows] == [
        ("large", MXFP8_WEIGHTS),
        ("stack#0", MXFP4_WEIGHTS),
        ("stack#1", MXFP8_WEIGHTS),
        ("tied[0]", MXFP4_WEIGHTS),
        ("tied[0]", MXFP4_WEIGHTS),
        ("head", None),
        ("@head:0", jf.as_recipe("bf16")),
    ]


def test_concatenated_weights_get_same_recipe():
    def apply_model(params, x):
        concatenated = jnp.concatenate([params["a"], params["b"]], 1)
        return (x @ concatenated).sum(1) + (x @ params["c"]).sum(1)

    params = {"a": W / 9, "b": W / 9, "c": W}
    rules = jf.propose_rules(jf.transform(apply_model, "fp8"), ["mxfp4", "mxfp8"], 6, params, X)
    assert rules == {"a": "mxfp4", "b": "mxfp4", "c": "mxfp8"}


def test_solve_knapsack_matches_exhaustive_search():
    rng, rows = np.random.default_rng(0), range(5)
    selections = [list(columns) for columns in itertools.product(range(3), repeat=5)]
    for _ in range(20):
        costs, penalties = rng.integers(1, 30, (5, 3)), rng.random((5, 3))
        penalties[0, 0], budget = np.inf, costs[:, 1].sum()
        feasible = [columns for columns in selections if costs[rows, columns].sum() <= budget]
        expected = min(feasible, key=lambda columns: penalties[rows, columns].sum())
        assert solve_knapsack(costs, penalties, budget) == expected


def test_proposal_has_lower_validation_loss_than_median_random_assignment():
    config = LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    settings, corpus = Settings(400, config, 16, 32, 1e-2), Corpus.of(python_documentation())
    key, rng = jax.random.key(0), np.random.default_rng(0)
    variables, state = initialize_training(settings, key)
    run_step = create_train_step(Llama(config), settings)
    for _ in range(settings.steps):
        batch = corpus.sample_train_batch(rng, 16, 32)
        variables, state, _ = run_step(variables, state, batch, key, {})

    def compute_token_losses(variables, tokens):
        logits = Llama(config).apply(variables, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])

    candidates = [jf.Recipe(weight="int3:block32"), jf.Recipe(weight="int8:block32")]
    loss = jf.transform(compute_token_losses, {"lm_head/*": None, "*": "fp8"})
    calibration_batch = corpus.sample_train_batch(rng, 16, 32)
    rules = jf.propose_rules(loss, candidates, 6.2, variables, calibration_batch)
    proposed = {name: recipe for name, recipe in rules.items() if recipe}
    validation_tokens = corpus.get_validation_batches(16, 32)[:16].reshape(-1, 33)
    evaluate_tokens = jax.jit(compute_token_losses)

    def compute_validation_loss(recipes):
        recipes_by_name = dict(zip(proposed, recipes, strict=True))

        def quantize_weight(key_path, w):
            recipe = recipes_by_name.get("/".join(entry.key for entry in key_path[1:]))
            return jf.fake_quantize(w, recipe.weight, axis=0) if recipe else w

        quantized = jax.tree.map_with_path(quantize_weight, variables)
        return evaluate_tokens(quantized, validation_tokens).mean()

    # All the weights have one size, so every permutation of the recipes has the same cost.
    recipes = list(proposed.values())
    random_losses = [compute_validation_loss(rng.permutation(recipes)) for _ in range(10)]
    assert compute_validation_loss(recipes) < np.median(random_losses)


def test_invalid_arguments_raise():
    loss = jf.transform(compute_losses, MXFP4_WEIGHTS)
    with pytest.raises(ValueError, match=r"bits must be at least 4\.25, .*; got 4"):
        jf.propose_rules(loss, ["mxfp4", "mxfp8"], 4, PARAMS, X)
    with pytest.raises(TypeError, match=r"candidates must be a list .*; got 'mxfp4'"):
        jf.propose_rules(loss, "mxfp4", 8, PARAMS, X)
