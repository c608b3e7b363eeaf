"""The validation loss that proposed rules add, against random rules with as many bits."""

import functools
import itertools
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import optax
from jax import Array

import jfloat as jf
from benchmarks.timing import Comparison
from benchmarks.workloads import KEY
from jfloat.lm import Corpus, Llama, Settings, python_documentation
from jfloat.lm.training import create_train_step, initialize_training
from jfloat.pytrees import PyTree

SETTINGS = Settings(400)
MODEL = Llama(SETTINGS.model)
CANDIDATES = ["mxfp4", "mxfp8"]

type Rules = Mapping[str, jf.Recipe | str | None]


def _compute_token_losses(variables: PyTree, tokens: Array) -> Array:
    logits = MODEL.apply(variables, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def benchmark_proposals() -> Iterator[Comparison]:
    corpus, rng = Corpus.of(python_documentation()), np.random.default_rng(0)
    sample_batch = functools.partial(
        corpus.sample_train_batch, rng, SETTINGS.batch, SETTINGS.context
    )
    variables, state = initialize_training(SETTINGS, KEY)
    step = create_train_step(MODEL, SETTINGS)
    for _ in range(SETTINGS.steps):
        variables, state, _ = step(variables, state, sample_batch(), KEY, {})

    def compute_validation_loss(rules: Rules | str) -> float:
        loss = jax.jit(jf.transform(_compute_token_losses, rules))
        batches = corpus.get_validation_batches(SETTINGS.batch, SETTINGS.context)
        return float(np.mean([loss(variables, tokens) for tokens in batches], dtype=float))

    loss = jf.transform(_compute_token_losses, {"lm_head/*": None, "*": "mxfp8"})
    fp32_loss = compute_validation_loss("fp32")
    flops = {row.name: row.flops for row in jf.audit(loss, variables, sample_batch()) if row.recipe}
    for bits in (5.25, 6.25, 7.25):
        proposed = jf.propose_rules(loss, CANDIDATES, bits, variables, sample_batch())

        def count_mxfp8_flops(rules: Rules) -> int:
            """FLOPs stand for storage here, because a weight's size is proportional to them."""
            return sum(flops[name] for name in flops if rules[name] == "mxfp8")

        choices = itertools.product(CANDIDATES, repeat=len(flops))
        all_rules = (proposed | dict(zip(flops, choice, strict=True)) for choice in choices)
        equal_cost_rules = [
            rules for rules in all_rules if count_mxfp8_flops(rules) == count_mxfp8_flops(proposed)
        ]
        random_losses = [
            compute_validation_loss(rules) - fp32_loss
            for rules in rng.choice(equal_cost_rules, 10, replace=False)
        ]
        label = f"loss added at {proposed.bits:.2f} bits"
        proposed_loss = compute_validation_loss(proposed) - fp32_loss
        yield Comparison(
            label,
            "median of 10 random",
            proposed_loss,
            float(np.median(random_losses)),
            max_ratio=1,
            unit="nat",
        )
        yield Comparison(label, "best of those", proposed_loss, min(random_losses), unit="nat")
