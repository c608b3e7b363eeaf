import jax
import numpy as np

import jfloat as jf
from jfloat.lm.llama import infer_abstract_variables
from jfloat.lm.rules import transform_llama


def test_recipe_applies_to_every_weight_except_head():
    config, tokens = jf.lm.LlamaConfig(256, 32, 32, 1), np.zeros((1, 4), np.int32)
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), infer_abstract_variables(config))
    rows = jf.audit(transform_llama(config, "fp8"), variables, tokens)
    assert [row.name for row in rows if row.recipe == jf.as_recipe("fp8")] == [
        *(f"layers_0/self_attn/{name}_proj/kernel" for name in "qkvo"),
        *(f"layers_0/mlp/{name}_proj/kernel" for name in ("gate", "up", "down")),
    ]
