import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest

import jfloat as jf
from tests.lm.reference import (
    CONFIG,
    compute_reference_logits,
    exact_matmul,
    log_softmax,
    make_random_tensors,
    write_model,
)

TIED_CONFIG = CONFIG | {"tie_word_embeddings": True}
TENSORS = make_random_tensors(TIED_CONFIG)
TOKENS = np.random.default_rng(1).integers(0, 11, 21)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jf.lm.load_pretrained(
        write_model(tmp_path_factory.mktemp("model"), TIED_CONFIG, TENSORS)
    )


def round_to_e5m2(x):
    return np.float64(x.astype(ml_dtypes.float8_e5m2))


def assert_score_matches_reference(score, windows, matmul):
    def compute_log_probs(matmul):
        logits = [compute_reference_logits(TIED_CONFIG, TENSORS, w[:-1], matmul) for w in windows]
        return log_softmax(np.concatenate(logits))

    quantized, exact = compute_log_probs(matmul), compute_log_probs(exact_matmul)
    targets = range(len(exact)), np.concatenate([window[1:] for window in windows])
    assert score.perplexity == pytest.approx(np.exp(-quantized[targets].mean()), rel=1e-4)
    assert score.unquantized_perplexity == pytest.approx(np.exp(-exact[targets].mean()), rel=1e-4)
    divergence = (np.exp(exact) * (exact - quantized)).sum(-1).mean()
    assert score.kl_divergence == pytest.approx(divergence, rel=1e-3)
    assert score.top1_agreement == np.mean(quantized.argmax(-1) == exact.argmax(-1))


def test_recipe_applies_to_projections_and_not_to_tied_head(model):
    def matmul(name, x, weight):
        return round_to_e5m2(x) @ round_to_e5m2(weight).T if "layers" in name else x @ weight.T

    score, fp32 = jf.lm.evaluate(model, TOKENS, ["e5m2:unscaled", "fp32"], context=8)
    assert_score_matches_reference(score, np.split(TOKENS, [8, 16]), matmul)
    assert score.top1_agreement < 1
    assert (fp32.kl_divergence, fp32.top1_agreement, fp32.bits_per_weight) == (0, 1, 32)


def test_rules_override_recipe_and_respect_weights_only(model):
    def matmul(name, x, weight):
        if "layers.1" in name:
            return x @ weight.T
        return x @ (round_to_e5m2(weight) if "layers" in name else weight.astype(np.float16)).T

    rules = {"*#1": None, "embed*": "fp16"}
    (score,) = jf.lm.evaluate(model, TOKENS, ["e5m2:unscaled"], rules=rules, weights_only=True)
    assert_score_matches_reference(score, [TOKENS], matmul)
    layer_size, head_size = 16 * (16 + 8 + 8 + 16 + 3 * 32), 11 * 16
    total_bits = 8 * layer_size + 32 * layer_size + 16 * head_size
    assert score.bits_per_weight == total_bits / (2 * layer_size + head_size)


def test_bits_per_weight_includes_scales_and_not_attention(model):
    recipe = jf.Recipe(weight="e2m1:mx16")
    (without_attention,) = jf.lm.evaluate(model, TOKENS, [recipe])
    (with_attention,) = jf.lm.evaluate(model, TOKENS, [recipe], rules={"@*": "e2m1:unscaled"})
    assert without_attention.bits_per_weight == with_attention.bits_per_weight == 4.5
    assert 0 < without_attention.kl_divergence < with_attention.kl_divergence < np.inf


@pytest.mark.parametrize("recipe", ["fp32", "mxfp8"])
def test_bits_per_weight_counts_packed_weights_at_stored_size(model, recipe):
    def pack_weight(key_path, weight):
        if key_path[-1].key == "embedding":
            return jf.quantize(weight, "e4m3:unscaled")
        if "mlp" not in jax.tree_util.keystr(key_path):
            return weight
        return jax.vmap(lambda matrix: jf.quantize(matrix, "nvfp4", axis=0))(weight)

    variables = jax.tree.map_with_path(pack_weight, model.variables)
    (score,) = jf.lm.evaluate(dataclasses.replace(model, variables=variables), TOKENS, [recipe])
    attention_size, mlp_size, head_size = 2 * 16 * 48, 2 * 3 * 16 * 32, 11 * 16
    # A row of 16 is one MX block. Each of the six NVFP4 matrices has a float32 scale.
    attention_bits = attention_size * (32 if recipe == "fp32" else 8.5)
    total_bits = attention_bits + 4.5 * mlp_size + 6 * 32 + 8 * head_size
    assert score.bits_per_weight == total_bits / (attention_size + mlp_size + head_size)


@pytest.mark.parametrize(
    "function",
    [lambda *args, **kwargs: jf.lm.evaluate(*args[:2], [args[2]], **kwargs), jf.lm.diagnose],
    ids=["evaluate", "diagnose"],
)
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("uint4:block32,fp16", {"weights_only": True}),
        ("e8m0", {}),
        (jf.Recipe(activation="uint8"), {}),
        (jf.Quantizer(jf.CodebookFormat([-0.25, 0, 0.5, 1]), jf.PerTensor()), {}),
        ("fp8", {"rules": {"*down_proj*": "uint8"}}),
        ("fp8", {"rules": {"@*": jf.Recipe(activation="uint8")}}),
    ],
)
def test_unsigned_format_on_signed_operand_raises(model, function, recipe, options):
    with pytest.raises(ValueError, match=r"needs a zero point.*Use a signed format"):
        function(model, TOKENS, recipe, **options)


def test_unsigned_format_applies_to_attention_probabilities(model):
    rules = {"@*v_proj*": jf.Recipe(activation="uint8")}
    (score,) = jf.lm.evaluate(model, TOKENS, ["fp32"], rules=rules)
    assert 0 < score.kl_divergence < 1e-3


def test_diagnose_reports_forward_operands_of_each_layer(model):
    expected = {}

    def matmul(name, x, weight):
        if "layers" not in name:
            return x @ weight.T
        _, _, layer, *path = name.split(".")
        for operand, values in ("activation", x), ("weight", weight):
            sqnr = 10 * np.log10((values**2).sum() / ((round_to_e5m2(values) - values) ** 2).sum())
            expected[f"layers/{'/'.join(path)}/kernel#{layer}", operand] = sqnr
        return round_to_e5m2(x) @ round_to_e5m2(weight).T

    compute_reference_logits(TIED_CONFIG, TENSORS, TOKENS[:7], matmul)
    rows = jf.lm.diagnose(model, TOKENS, jf.Recipe(*["e5m2:unscaled"] * 2), context=8).rows()
    actual = {(row.name, row.operand): row.sqnr for row in rows if row.quantizer}
    assert actual == pytest.approx(expected, abs=0.01)


def test_nan_logits_propagate_to_every_metric(tmp_path):
    tensors = TENSORS | {"model.layers.0.mlp.up_proj.weight": np.full((32, 16), 1e5, "f4")}
    model = jf.lm.load_pretrained(write_model(tmp_path, TIED_CONFIG, tensors))
    overflowing_recipe = jf.Recipe(weight="e4m3:unscaled", accumulator="e5m2b30")
    (score,) = jf.lm.evaluate(model, TOKENS, [overflowing_recipe])
    assert np.isnan([score.perplexity, score.kl_divergence]).all()
    assert score.top1_agreement == 0


@pytest.mark.parametrize(
    ("tokens", "recipe", "options", "message"),
    [
        ([1, 11], "fp8", {}, "from 0 to 10; got 11"),
        ([1], "fp8", {}, "at least 2 tokens"),
        (TOKENS, "fp8_delayed", {}, "earlier training steps"),
        (TOKENS, "fp8", {"context": 65}, "at most 64"),
        (TOKENS, "fp8", {"rules": {"*dwon*": None}}, "matches no matmul"),
        (TOKENS, "fp8", {"rules": {"*_proj*": "bf16"}}, "no matmul for the recipe"),
        (TOKENS, "fp8", {"rules": {"@*": "fp8"}, "weights_only": True}, "have no weights"),
    ],
)
def test_invalid_arguments_raise(model, tokens, recipe, options, message):
    with pytest.raises(ValueError, match=message):
        jf.lm.evaluate(model, tokens, [recipe], **options)
