"""The rules that apply a recipe to the language model's matmuls."""

import dataclasses
from collections.abc import Mapping

from jfloat.lm.llama import Llama, LlamaConfig
from jfloat.matmuls import RecipeLike, as_recipe
from jfloat.quantization.ranges import check_signed
from jfloat.transforms import Rules, transform
from jfloat.transforms.linen import TransformedLinen

type RuleOverrides = Mapping[str, RecipeLike | None]

# With the recipe `None`, a GPU would round the operands to TF32.
UNQUANTIZED = "fp32"
_QUERY_BLOCK_SIZE = 256
_ATTENTION_MATMULS = [f"self_attn/{name}_proj/kernel:0" for name in "kv"]
_PROJECTION_MATMULS = [f"self_attn/{name}_proj/kernel" for name in "qkvo"]
_PROJECTION_MATMULS += [f"mlp/{name}_proj/kernel" for name in ("gate", "up", "down")]


def get_head_name(config: LlamaConfig) -> str:
    """Return the name of the matmul that computes the logits."""
    return "embed_tokens/embedding" if config.tie_word_embeddings else "lm_head/kernel"


def transform_llama(
    config: LlamaConfig, recipe: RecipeLike, overrides: RuleOverrides | None = None
) -> TransformedLinen:
    """Apply `recipe` to the layers' projections. As in published recipes, the head is unquantized.

    Args:
        overrides: rules that take precedence, in which `None` is float32.
    """
    rules = {glob: override or UNQUANTIZED for glob, override in (overrides or {}).items()}
    for glob, rule_recipe in [("*", recipe), *rules.items()]:
        check_signed_operands(rule_recipe, glob)
    find_override = (Rules.parse(rules) if rules else Rules(())).find_glob
    # Query blocks would change the names and the scales of the attention matmuls.
    has_attention_rule = any(glob.startswith("@") for glob in rules)
    query_block_size = None if has_attention_rule else _QUERY_BLOCK_SIZE
    layers = [f"layers_{index}" for index in range(config.num_hidden_layers)]
    layers = ["layers"] if config.scan_layers else layers

    if all(find_override(f"{layer}/{name}") for layer in layers for name in _PROJECTION_MATMULS):
        raise ValueError(
            f"the rules {', '.join(rules)} match every projection, which leaves no matmul for the "
            "recipe: use narrower globs"
        )
    # A rule that applies to no matmul is an error, so these defaults are added only if needed.
    if not find_override(get_head_name(config)):
        rules[get_head_name(config)] = UNQUANTIZED
    if not all(
        find_override(f"@{layer}/{name}") for layer in layers for name in _ATTENTION_MATMULS
    ):
        rules["@*"] = UNQUANTIZED
    model = Llama(dataclasses.replace(config, query_block_size=query_block_size))
    return transform(model, rules | {"*": recipe})


def check_signed_operands(recipe: RecipeLike, glob: str = "*") -> None:
    """Raise if `recipe` would clip the negative values of a matmul that `glob` matches."""
    # The activation of attention's second matmul is the result of a softmax.
    has_unsigned_activation = glob.startswith("@") and "v_proj" in glob
    for operand, quantizer in as_recipe(recipe).operands.items():
        if quantizer and not (has_unsigned_activation and operand.endswith("activation")):
            check_signed(quantizer, f"the model's {operand} operands")


def check_no_delayed_scaling(model: TransformedLinen) -> None:
    if model.rules.is_delayed:
        raise ValueError(
            "a recipe with delayed scaling cannot be evaluated, because its scales come from "
            "earlier training steps: use a recipe with per-tensor scaling, such as fp8"
        )
