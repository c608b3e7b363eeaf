import jax
import numpy as np
from flax.traverse_util import flatten_dict

from jfloat.lm import Llama, LlamaConfig
from tests.lm.reference import CONFIG, compute_reference_logits


def test_logits_of_unscanned_layers_with_query_blocks_match_reference():
    sizes = {k: v for k, v in CONFIG.items() if k.endswith(("size", "layers", "heads"))}
    model = Llama(LlamaConfig(**sizes, rms_norm_eps=1e-6, query_block_size=3))
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, CONFIG["vocab_size"], (2, 7))
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)
    tensors = {}
    for (*modules, param_name), x in flatten_dict(variables["params"]).items():
        name = ".".join(["model", *modules, "weight"]).replace("layers_", "layers.")
        tensors[name.replace("model.lm_head", "lm_head")] = x.T if param_name == "kernel" else x
    with jax.default_matmul_precision("highest"):
        logits = jax.jit(model.apply)(variables, tokens)
    expected = [compute_reference_logits(CONFIG, tensors, sequence) for sequence in tokens]
    np.testing.assert_allclose(logits, expected, atol=1e-4, equal_nan=False)
