"""One window of `jfloat eval`, on random weights in the shapes of SmolLM2-135M."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec

import jax
import qwix

import jfloat as jf
from benchmarks.quantizers import QWIX_TYPES
from benchmarks.timing import Comparison, Job, jit_job, time_jobs
from jfloat.lm.rules import transform_llama

HAS_TRANSFORMERS = all(map(find_spec, ("torch", "transformers")))
if HAS_TRANSFORMERS:
    lazy import torch
    lazy import transformers

CONFIG = jf.lm.LlamaConfig(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True, scan_layers=True)
RECIPES = "e4m3", "mxfp4"
KEY = jax.random.key(0)


def _create_qwix_job(recipe: str, tokens: jax.Array) -> Job:
    """Quantize the weights ahead of time, as qwix's documentation advises."""
    qtype, block_size = QWIX_TYPES[recipe]
    rule = qwix.QuantizationRule(
        module_path=".*_proj", weight_qtype=qtype, act_qtype=qtype, tile_size=block_size
    )
    model = qwix.quantize_model(jf.lm.Llama(CONFIG), qwix.PtqProvider([rule]))
    jax.clear_caches()
    packed = jax.jit(model.init)(KEY, tokens[:, :1])
    job = partial(jax.jit(model.apply).lower(packed, tokens).compile(), packed, tokens)
    jax.clear_caches()
    return job


def _create_transformers_job(tokens: jax.Array) -> Job:
    """Run unquantized, which is a lower bound for any library that is built on transformers."""
    sizes = {name: size for name, size in asdict(CONFIG).items() if isinstance(size, int)}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).requires_grad_(False)
    return partial(model.eval(), torch.tensor(tokens.tolist()), use_cache=False)


def benchmark_evaluation() -> Iterator[Comparison]:
    stock = jf.lm.Llama(CONFIG)
    model = jf.lm.Pretrained(CONFIG, jax.jit(stock.init)(KEY, jax.numpy.zeros((1, 1), int)))
    for context in 128, 1024:
        window = jax.random.randint(KEY, (1, context), 0, CONFIG.vocab_size)
        inputs = model.variables, window[:, :-1]
        jobs = {f"qwix {recipe}": _create_qwix_job(recipe, inputs[1]) for recipe in RECIPES}
        jobs |= {
            recipe: jit_job(transform_llama(CONFIG, recipe).apply, *inputs) for recipe in RECIPES
        }
        jobs["stock float32"] = jit_job(stock.apply, *inputs)
        jobs["evaluate"] = partial(jf.lm.evaluate, model, window[0], RECIPES)
        if HAS_TRANSFORMERS:
            jobs["transformers float32"] = _create_transformers_job(inputs[1])
        seconds = time_jobs(jobs, rounds=3)
        for recipe in RECIPES:
            label = f"logits {recipe}, {context} tokens"
            yield Comparison(
                label, "qwix", seconds[recipe], seconds[f"qwix {recipe}"], min_speedup=2
            )
            for reference_name in sorted(name for name in seconds if name.endswith("float32")):
                yield Comparison(
                    label, reference_name, seconds[recipe], seconds[reference_name], max_ratio=1
                )
        pass_count = 1 + len(RECIPES)
        yield Comparison(
            f"evaluate, a pass of {context}",
            "stock",
            seconds["evaluate"] / pass_count,
            seconds["stock float32"],
        )
