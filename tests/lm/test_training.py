import math
from dataclasses import replace

import jax
import numpy as np
import pytest

import jfloat as jf
from jfloat.lm import Corpus, LlamaConfig, Settings, Trainer, training
from jfloat.lm.llama import infer_abstract_variables

MODEL = LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
SETTINGS = Settings(150, MODEL, batch=8, context=16, learning_rate=1e-2)
# A bigram model cannot predict the letter after "-", so its loss is ln(2) / 2. Two bytes of
# context determine it.
CORPUS = Corpus.of("a-b-" * 500)


def test_training_beats_bigram_model_and_is_reproducible_from_seed():
    trainer, reported_losses = Trainer(SETTINGS, "mxfp4", CORPUS), []
    run = trainer.run(0, reported_losses.append)
    assert run.train_losses[0] == pytest.approx(math.log(256), rel=0.05)
    assert run.validation_loss < math.log(2) / 4
    assert reported_losses == run.train_losses
    assert len(reported_losses) == SETTINGS.steps
    assert trainer.run(0).train_losses == reported_losses
    other_run = trainer.run(1)
    assert other_run.validation_loss < math.log(2) / 4
    assert other_run.train_losses != reported_losses


def test_training_converges_with_quantized_state_and_dynamic_loss_scale():
    settings = replace(SETTINGS, params="bf16", moments="fp16", loss_scale="dynamic")
    assert Trainer(settings, "fp16", CORPUS).run(0).validation_loss < math.log(2) / 4


def test_seed_gives_same_weights_and_batches_under_each_recipe():
    settings = Settings(5, MODEL, batch=8, context=16)
    corpus = Corpus.of("".join(np.random.default_rng(0).choice(list("abcdefgh"), 2000)))
    fp32, e8m16 = (Trainer(settings, r, corpus).run(3).train_losses for r in ("fp32", "e8m16"))
    assert len(fp32) == settings.steps
    assert fp32 != e8m16
    np.testing.assert_allclose(fp32, e8m16, rtol=1e-5)


def test_accumulator_modifies_recipe(monkeypatch):
    recipes = []
    monkeypatch.setattr(training, "transform_llama", lambda config, recipe: recipes.append(recipe))
    Trainer(replace(SETTINGS, accumulator="h100"), "fp8", CORPUS)
    gradient = "e5m2:tensor:stochastic"
    assert recipes == [jf.Recipe("e4m3", "e4m3", gradient, "h100")]


def test_diverged_run_stops_and_has_no_validation_loss():
    recipe = jf.Recipe(gradient=jf.Quantizer("e5m2", None))
    settings = Settings(50, MODEL, batch=8, context=16, learning_rate=1e20)
    run = Trainer(settings, recipe, CORPUS).run(0)
    assert run.validation_loss is None
    assert 0 < len(run.train_losses) < settings.steps
    assert np.isfinite(run.train_losses).all()


def test_scanned_layers_have_separate_scales():
    model = replace(MODEL, num_hidden_layers=2, scan_layers=True)
    settings = Settings(10, model, params="int4:tensor:nearest_even")
    optimizer = training.create_optimizer(settings, jax.random.key(0))
    stack = np.array([[[7.0, 3.2]], [[7000.0, 1900.0]]], np.float32)
    variables = {"params": {"layers": {"kernel": stack}}}
    zeros = jax.tree.map(np.zeros_like, variables)
    updates, _ = optimizer.update(zeros, optimizer.init(variables), variables)
    result = stack + updates["params"]["layers"]["kernel"]
    np.testing.assert_allclose(result, [[[7, 3]], [[7000, 2000]]], rtol=1e-3)


def test_corpus_with_tokens_outside_vocabulary_raises():
    with pytest.raises(ValueError, match="from 0 to 10; got 98"):
        Trainer(Settings(2, replace(MODEL, vocab_size=11)), "fp32", CORPUS)


def test_byte_corpus_for_model_with_larger_vocabulary_raises():
    model = replace(MODEL, vocab_size=1000)
    with pytest.raises(ValueError, match=r"has bytes as tokens, .*vocab_size of 1000"):
        Trainer(Settings(2, model), "fp32", CORPUS, start=infer_abstract_variables(model))


@pytest.mark.parametrize("recipe", ["uint8", jf.Recipe(gradient="uint8")])
def test_unsigned_recipe_raises(recipe):
    with pytest.raises(ValueError, match="needs a zero point"):
        Trainer(SETTINGS, recipe, CORPUS)


def test_optimizer_quantizers_are_checked_without_training():
    training.check_optimizer_quantizers("bf16", "af8")
    for params, moments in ("uint8", None), (None, "uint8"):
        with pytest.raises(ValueError, match="needs a zero point"):
            training.check_optimizer_quantizers(params, moments)


def test_start_variables_of_another_config_raise():
    start = infer_abstract_variables(MODEL)
    with pytest.raises(ValueError, match="`start` must have the variable shapes"):
        Trainer(Settings(2), "fp32", CORPUS, start=start)
