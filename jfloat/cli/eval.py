"""`jfloat eval`: measure a trained model under each recipe."""

import math
from pathlib import Path
from typing import TypedDict

import typer
from rich.table import Table

from jfloat import lm, quantization
from jfloat.cli.lm_common import (
    exit_on_input_error,
    load_model,
    load_text,
    parse_recipes,
    serialize_diagnosis,
    tabulate_diagnosis,
)
from jfloat.cli.terminal import (
    create_table,
    escape_control_characters,
    exit_on_user_error,
    exit_with_error,
    print_json,
    print_table,
    show_progress,
)
from jfloat.lm.evaluation import DEFAULT_CONTEXT
from jfloat.matmuls import Recipe


class _EvaluationKeywords(TypedDict):
    rules: dict[str, Recipe | None]
    weights_only: bool
    context: int
    seed: int


def run_eval(
    model_name: str,
    recipe_names: list[str],
    *,
    text_path: Path | None,
    max_tokens: int,
    context: int | None,
    weights_only: bool,
    rule_options: list[str],
    accumulator: str | None,
    seed: int,
    diagnose: bool,
    as_json: bool,
) -> None:
    recipes = parse_recipes(recipe_names, accumulator)
    rules = _parse_rules(rule_options, accumulator)
    with exit_on_input_error(text_path):
        text = load_text(text_path)
        model = load_model(model_name, quiet=as_json)
        tokens = model.tokenize(text, max_tokens)
        context = min(model.resolve_context(context, DEFAULT_CONTEXT), max(len(tokens), 2))
    keywords = _EvaluationKeywords(
        rules=rules, weights_only=weights_only, context=context, seed=seed
    )

    with exit_on_user_error(), show_progress(quiet=as_json) as progress:
        task = progress.add_task("tokens", total=len(tokens) * len(recipes))
        results = lm.evaluate(
            model,
            tokens,
            list(recipes.values()),
            on_pass=lambda token_count: progress.advance(task, token_count),
            **keywords,
        )
        diagnoses = {
            name: lm.diagnose(model, tokens, recipes[name], **keywords)
            for name in (progress.track(recipes, description="diagnoses") if diagnose else ())
        }
    scores = dict(zip(recipes, results, strict=True))

    if as_json:
        runs = [
            {
                **_serialize_score(name, recipes[name], score, weights_only),
                "tokens": len(tokens),
                "context": context,
                "weights_only": weights_only,
                "rules": rule_options,
                "accumulator": accumulator,
                "seed": seed,
                **({"revision": model.revision} if model.revision else {}),
                **({"diagnosis": serialize_diagnosis(diagnoses[name])} if diagnose else {}),
            }
            for name, score in scores.items()
        ]
        print_json({"runs": runs})
        return

    print_table(_tabulate_scores(scores))
    extent = "The text's first" if len(tokens) == max_tokens else "All"
    typer.echo(f"{extent} {len(tokens)} tokens, in windows of {context}. KL is in nats per token.")
    operands = "weights" if weights_only else "weights and activations"
    typer.echo(f"Quantized: the {operands} of the layers' projections.")
    if rule_options:
        typer.echo(f"Exceptions: {escape_control_characters(', '.join(rule_options))}.")
    if accumulator:
        typer.echo(f"Accumulator: {accumulator}.")
    for name, recipe in recipes.items():
        if recipe.weight and quantization.PRESETS.get(name, recipe.weight) != recipe.weight:
            typer.echo(f"{name} is the training recipe, with weights in {recipe.weight.name}.")
    for name, diagnosis in diagnoses.items():
        typer.echo(f"\nThe worst operands of {name}, in the first window:")
        print_table(tabulate_diagnosis(diagnosis))


def _parse_rules(rule_options: list[str], accumulator: str | None) -> dict[str, Recipe | None]:
    rules: dict[str, Recipe | None] = {}
    for option in rule_options:
        # A recipe may contain "=", as in "int8:tensor,amax=3", and a matmul's name does not.
        glob, _, name = (part.strip() for part in option.partition("="))
        if not glob or not name:
            exit_with_error(
                f"--rule must be GLOB=RECIPE, as in '*down_proj*=fp8' or '*#0=none'; got {option!r}"
            )
        if glob in rules:
            exit_with_error(f"there are two rules for {glob!r}: remove one")
        is_unquantized = name.lower() in ("none", "fp32")
        rules[glob] = None if is_unquantized else parse_recipes([name], accumulator)[name.lower()]
    return rules


def _serialize_score(
    name: str, recipe: Recipe, score: lm.Score, weights_only: bool
) -> dict[str, object]:
    return {
        "recipe": name,
        "perplexity": score.perplexity,
        "kl_divergence": score.kl_divergence,
        "top1_agreement": score.top1_agreement,
        "bits_per_weight": score.bits_per_weight,
        "unquantized_perplexity": score.unquantized_perplexity,
        "weight": recipe.weight and recipe.weight.name,
        "activation": None if weights_only else recipe.activation and recipe.activation.name,
    }


def _tabulate_scores(scores: dict[str, lm.Score]) -> Table:
    table = create_table("recipe", "perplexity", "change", "KL", "top-1", "bits/weight")
    baseline = next(iter(scores.values())).unquantized_perplexity
    table.add_row("unquantized", _format_perplexity(baseline), "-", "-", "-", "32.00")
    for name, score in scores.items():
        table.add_row(
            name,
            _format_perplexity(score.perplexity),
            _format_change(score.perplexity / baseline),
            f"{score.kl_divergence:.3g}",
            f"{score.top1_agreement:.1%}",
            f"{score.bits_per_weight:.2f}",
        )
    return table


def _format_perplexity(perplexity: float) -> str:
    return f"{perplexity:.4f}" if perplexity < 1e5 else f"{perplexity:.3g}"


def _format_change(ratio: float) -> str:
    if math.isnan(ratio):
        return "-"
    return f"{ratio - 1:+.2%}" if ratio < 10 else f"x{ratio:.3g}"
