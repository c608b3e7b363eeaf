"""What the experiments on language models share."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from harness import Experiment, Option, Table, estimate_mean

import jfloat as jf

_TEXT_DIRECTORY = Path(__file__).resolve().parents[2] / "shared/data/text"
MODEL = Option("HuggingFaceTB/SmolLM2-135M", None, "a name on Hugging Face, or a directory")
TEST_TEXT = Option(_TEXT_DIRECTORY / "wikitext-2-test.txt", None, "the text to evaluate on")
TRAIN_TEXT = Option(_TEXT_DIRECTORY / "wikitext-2-valid.txt", None, "the text to train on")
EVALUATION_OPTIONS = {
    "model": MODEL,
    "text": TEST_TEXT,
    "windows": Option(12, 2, "windows of the text to evaluate on"),
    "context": Option(1024, 32, "tokens in a window"),
}
"""The options that `load_model` and `evaluate_recipes` read."""
TRAINING_OPTIONS = {
    "train_text": TRAIN_TEXT,
    "steps": Option(600, 4, "training steps"),
    "seeds": Option(3, 2, "runs of each configuration"),
    "width": Option(128, 16, "the trained model's hidden size, a multiple of 8"),
    "layers": Option(2, 1, "the trained model's number of layers"),
    "batch": Option(12, 2, "windows of 64 bytes in a step"),
}
"""The options that `train_from_scratch` reads."""


def load_model(experiment: Experiment) -> jf.lm.Pretrained:
    """Load --model. A quick run defaults to a random model, so that it needs no download."""
    if experiment.model:
        model = jf.lm.load_pretrained(experiment.model)
        digest = hashlib.sha256(f"{model.config}{model.tokenizer.to_str()}".encode())
        for leaf in jax.tree.leaves(model.variables):
            digest.update(np.ascontiguousarray(leaf))
        experiment.record_settings(checkpoint=digest.hexdigest())
        return model
    config = jf.lm.LlamaConfig(256, 16, 16, 1, initializer_range=0.2, scan_layers=True)
    return jf.lm.Pretrained(config, _initialize_variables(config))


@jax.jit(static_argnames="config")
def _initialize_variables(config: jf.lm.LlamaConfig) -> Mapping[str, object]:
    return jf.lm.Llama(config).init(jax.random.key(0), np.zeros((1, 1), np.int32))


def select_windows(experiment: Experiment, model: jf.lm.Pretrained) -> np.ndarray:
    """Select evenly spaced windows, because the text's articles differ in difficulty."""
    tokens, context = model.tokenize(experiment.text), experiment.context
    if (window_count := len(tokens) // context) < experiment.windows:
        raise ValueError(
            f"--windows must be at most {window_count}, the number of windows of {context} tokens "
            f"in the text; got {experiment.windows}"
        )
    indices = np.linspace(0, window_count - 1, experiment.windows).astype(int)
    return tokens[: window_count * context].reshape(window_count, context)[indices]


def evaluate_recipes(
    experiment: Experiment, model: jf.lm.Pretrained, recipes: dict[str, jf.Recipe]
) -> tuple[float, Table]:
    """Return the unquantized perplexity, and each recipe's metrics with intervals over windows."""

    def evaluate_window(window: np.ndarray) -> dict[str, list[float]]:
        scores = jf.lm.evaluate(model, window, list(recipes.values()), context=experiment.context)
        return {
            name: [np.mean(metric, dtype=float) for metric in score]
            for name, score in zip(recipes, scores, strict=True)
        }

    results = [
        experiment.compute_once(f"window {index}", evaluate_window, window)
        for index, window in enumerate(select_windows(experiment, model))
    ]
    table: Table = {}
    for name in recipes:
        metrics = np.array([result[name] for result in results], float)
        loss, divergence, agreement, unquantized_loss, bits = metrics.T
        table[name] = {
            "bits": bits[0],
            "perplexity": np.exp(loss.mean()),
            "added loss": estimate_mean(loss - unquantized_loss),
            "KL": estimate_mean(divergence),
            "top-1, %": 100 * agreement.mean(),
        }
    return np.exp(unquantized_loss.mean()), table


def train_from_scratch(
    experiment: Experiment, name: str, recipe: jf.Recipe | str, params: jf.Quantizer | None = None
) -> np.ndarray:
    """Train a small byte-level model, and return the validation loss of each seed."""
    if experiment.width % 8:
        raise ValueError(f"--width must be a multiple of 8; got {experiment.width}")
    config = jf.lm.LlamaConfig(256, experiment.width, 3 * experiment.width, experiment.layers)
    settings = jf.lm.Settings(experiment.steps, config, experiment.batch, params=params)
    trainer = jf.lm.Trainer(settings, recipe, jf.lm.Corpus.of(experiment.train_text))

    def train_seed(seed: int) -> float | None:
        return trainer.run(seed).validation_loss

    losses = [
        experiment.compute_once(f"{name}, seed {seed}", train_seed, seed)
        for seed in range(experiment.seeds)
    ]
    return np.array(losses, float)
