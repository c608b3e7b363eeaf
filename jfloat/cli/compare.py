"""`jfloat compare`: train one model under each recipe, and report the losses."""

import contextlib
import dataclasses
import os
import re
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import typer
from matplotlib.figure import Figure
from rich.table import Table

from jfloat import lm
from jfloat.checkpoint import open_atomic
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
    exit_on_user_error,
    exit_with_error,
    format_json,
    print_json,
    print_table,
    show_progress,
)
from jfloat.lm.training import LossScale, check_optimizer_quantizers
from jfloat.pytrees import PyTree

_PRETRAINING_DEFAULTS = lm.Settings(steps=400)
_FINE_TUNING_DEFAULTS = lm.Settings(steps=40, batch=4, learning_rate=1e-4, validation_batches=16)
_POINTS_PER_CURVE = 40
_LINE_STYLES = ("-", "--", ":", "-.")


class _Variant(NamedTuple):
    """One row of the table: a recipe and its options. The field names are also JSON keys."""

    recipe: str
    params: str | None = None
    moments: str | None = None
    loss_scale: LossScale | None = None
    accumulator: str | None = None

    @property
    def options(self) -> dict[str, object]:
        return {name: value for name, value in self._asdict().items() if name != "recipe" and value}

    def __str__(self) -> str:
        options = (f"{name.replace('_', ' ')} {value}" for name, value in self.options.items())
        return ", ".join([self.recipe, *(option.removesuffix(".0") for option in options)])


class _TrainingTask(NamedTuple):
    settings: lm.Settings
    corpus: lm.Corpus
    start_variables: PyTree
    """The variables to fine-tune, or `None` to train from random ones."""


class _ReferenceLoss(NamedTuple):
    """A validation loss that training should improve on."""

    model_description: str
    loss: float
    token_unit: str


type _RunsByVariant = dict[_Variant, list[lm.Run]]

_BASELINE = _Variant("fp32")


def run_compare(
    recipe_names: list[str],
    *,
    text_path: Path | None,
    model_name: str | None,
    steps: int | None,
    batch: int | None,
    context: int | None,
    learning_rate: float | None,
    seed_count: int,
    output_directory: Path,
    as_json: bool,
    params: str | None,
    moments: str | None,
    loss_scale: str | None,
    accumulator: str | None,
    diagnose: bool,
) -> None:
    variants = _parse_variants(recipe_names, params, moments, loss_scale, accumulator)
    if not as_json and _BASELINE not in variants:
        variants = [_BASELINE, *variants]  # The table's differences are relative to it.
    if learning_rate is not None and not 0 < learning_rate <= 1:
        exit_with_error(f"--learning-rate must be above 0 and at most 1; got {learning_rate}")
    defaults = _PRETRAINING_DEFAULTS if model_name is None else _FINE_TUNING_DEFAULTS
    settings = dataclasses.replace(
        defaults,
        steps=steps or defaults.steps,
        batch=batch or defaults.batch,
        learning_rate=learning_rate or defaults.learning_rate,
    )
    task = _load_task(settings, context, text_path, model_name, quiet=as_json)
    _check_writable(output_directory)

    runs = _train_variants(variants, task, seed_count, diagnose, quiet=as_json)
    reference = _compute_reference_loss(task)
    diagnoses = {variant: run.diagnosis for variant, (run, *_) in runs.items() if run.diagnosis}
    if as_json:
        print_json(_serialize_runs(runs))
    else:
        print_table(_tabulate_runs(runs))
        _print_legend(reference, settings.steps, seed_count)
        for variant, diagnosis in diagnoses.items():
            typer.echo(f"\nThe worst operands of {variant}, at the end of seed 0:")
            print_table(tabulate_diagnosis(diagnosis))
    figures = {"loss.png": _plot_losses(runs, reference)}
    for variant, diagnosis in diagnoses.items():
        stem = re.sub(r"\W+", "-", variant.recipe)
        figures[f"{stem}-sqnr.png"] = diagnosis.plot_heat_map()
        figures[f"{stem}-histogram.png"] = diagnosis.plot_histogram()
    runs_json = format_json(_serialize_runs(runs, include_train_losses=True))
    _save_results(output_directory, runs_json, figures)
    if not as_json:
        other_plots = ", the diagnosis plots" if diagnoses else ""
        typer.echo(f"Saved loss.png{other_plots} and runs.json in {output_directory}")


def _save_results(directory: Path, runs_json: str, figures: dict[str, Figure]) -> None:
    """Replace all the files together, so that the plots always belong to runs.json."""
    with exit_on_user_error():
        try:
            directory.mkdir(parents=True, exist_ok=True)
            paths = [directory / name for name in ("runs.json", *figures)]
            with open_atomic(paths) as (json_file, *plot_files):
                json_file.write(runs_json.encode())
                for figure, file in zip(figures.values(), plot_files, strict=True):
                    figure.savefig(file, format="png")
        except OSError as error:
            _exit_with_write_error(directory, error)


def _parse_variants(
    recipe_names: list[str],
    params: str | None,
    moments: str | None,
    loss_scale: str | None,
    accumulator: str | None,
) -> list[_Variant]:
    with exit_on_user_error():
        check_optimizer_quantizers(params, moments)
    recipes = parse_recipes(recipe_names, accumulator)
    params, moments, accumulator = (
        name and name.lower() for name in (params, moments, accumulator)
    )
    scale = None if loss_scale is None else _parse_loss_scale(loss_scale)
    return [_Variant(name, params, moments, scale, accumulator) for name in recipes]


def _parse_loss_scale(text: str) -> LossScale:
    if text.lower() == "dynamic":
        return "dynamic"
    with contextlib.suppress(ValueError):
        if 2**-64 <= float(text) <= 2**64:
            return float(text)
    exit_with_error(f"--loss-scale must be dynamic or a number from 2^-64 to 2^64; got {text!r}")


def _load_task(
    settings: lm.Settings,
    context: int | None,
    text_path: Path | None,
    model_name: str | None,
    quiet: bool,
) -> _TrainingTask:
    with exit_on_input_error(text_path):
        text = load_text(text_path)
        if model_name is None:
            settings = dataclasses.replace(settings, context=context or settings.context)
            task = _TrainingTask(settings, lm.Corpus.of(text), None)
        else:
            model = load_model(model_name, quiet)
            context = model.resolve_context(context, settings.context)
            settings = dataclasses.replace(settings, model=model.config, context=context)
            task = _TrainingTask(settings, lm.Corpus.of(text, model.tokenize), model.variables)
        task.corpus.check_tokens(settings.context, settings.model.vocab_size)
    return task


def _check_writable(directory: Path) -> None:
    """Exit now if the results could not be saved after minutes of training."""
    try:
        candidates = directory, *directory.absolute().parents
        tempfile.TemporaryFile(dir=next(filter(os.path.lexists, candidates))).close()
    except OSError as error:
        _exit_with_write_error(directory, error)


def _exit_with_write_error(directory: Path, error: OSError) -> NoReturn:
    cause = str(error.strerror).lower()
    exit_with_error(f"cannot write to {str(directory)!r}: {cause}. Choose another --out")


def _train_variants(
    variants: list[_Variant], task: _TrainingTask, seed_count: int, diagnose: bool, quiet: bool
) -> _RunsByVariant:
    runs: _RunsByVariant = {variant: [] for variant in variants}
    steps = task.settings.steps
    with show_progress(quiet) as progress:
        progress_task = progress.add_task("", total=len(variants) * seed_count * steps)
        for variant in variants:
            settings = dataclasses.replace(
                task.settings,
                params=variant.params,
                moments=variant.moments,
                loss_scale=variant.loss_scale,
                accumulator=variant.accumulator,
            )
            trainer = lm.Trainer(
                settings,
                variant.recipe,
                task.corpus,
                diagnose=diagnose and (variant != _BASELINE or len(variants) == 1),
                start=task.start_variables,
            )
            for seed in range(seed_count):
                label = f"{variant}, seed {seed}"
                completed = steps * sum(map(len, runs.values()))
                progress.update(
                    progress_task, description=f"{label}: compiling", completed=completed
                )

                def report_step(loss: float, label: str = label) -> None:
                    description = f"{label}: loss {loss:.3f}"
                    progress.update(progress_task, description=description, advance=1)

                run = trainer.run(seed, report_step)
                runs[variant].append(run)
                progress.console.print(f"{label}: {_describe_run(run)}")
    return runs


def _describe_run(run: lm.Run) -> str:
    if run.validation_loss is None:
        return f"diverged after {len(run.train_losses)} steps"
    return f"validation loss {run.validation_loss:.4f}"


def _compute_reference_loss(task: _TrainingTask) -> _ReferenceLoss:
    settings, corpus, start_variables = task
    if start_variables is None:
        batches = corpus.get_validation_batches(settings.batch, settings.context)
        return _ReferenceLoss("a bigram model", corpus.compute_bigram_loss(batches), "byte")
    loss = lm.Trainer(settings, "fp32", corpus).validation_loss(start_variables)
    return _ReferenceLoss("the model before fine-tuning", loss, "token")


def _serialize_runs(runs: _RunsByVariant, include_train_losses: bool = False) -> dict[str, object]:
    def serialize_run(variant: _Variant, run: lm.Run) -> dict[str, object]:
        return {
            "recipe": variant.recipe,
            **variant.options,
            "seed": run.seed,
            "validation_loss": run.validation_loss,
            "step_ms": run.step_ms,
            "steps": len(run.train_losses),
            "diverged": run.validation_loss is None,
            **({"train_losses": run.train_losses} if include_train_losses else {}),
            **({"diagnosis": serialize_diagnosis(run.diagnosis)} if run.diagnosis else {}),
        }

    return {"runs": [serialize_run(variant, run) for variant in runs for run in runs[variant]]}


def _get_losses_by_seed(runs: list[lm.Run]) -> dict[int, float]:
    return {run.seed: run.validation_loss for run in runs if run.validation_loss is not None}


def _tabulate_runs(runs: _RunsByVariant) -> Table:
    table = create_table("recipe", "validation loss", f"from {_BASELINE}", "spread", "ms/step")
    baseline_losses = _get_losses_by_seed(runs[_BASELINE])
    for variant, variant_runs in runs.items():
        losses, run_count = _get_losses_by_seed(variant_runs), len(variant_runs)
        mean, change, deviation = "diverged", "-", "-"
        if losses:
            mean = f"{statistics.mean(losses.values()):.4f}"
        if 0 < len(losses) < run_count:
            mean += f" ({run_count - len(losses)} of {run_count} diverged)"
        if variant != _BASELINE and (seeds := losses.keys() & baseline_losses.keys()):
            baseline_total = sum(baseline_losses[seed] for seed in seeds)
            change = f"{sum(losses[seed] for seed in seeds) / baseline_total - 1:+.2%}"
        if len(losses) > 1:
            deviation = f"{statistics.stdev(losses.values()):.4f}"
        step_ms = statistics.median(run.step_ms for run in variant_runs)
        table.add_row(str(variant), mean, change, deviation, f"{step_ms:.1f}")
    return table


def _print_legend(reference: _ReferenceLoss, steps: int, seed_count: int) -> None:
    description, loss, unit = reference
    typer.echo(f"Nats per {unit} after step {steps}. {description.capitalize()} gets {loss:.4f}.")
    if seed_count > 1:
        typer.echo(f"Mean of {seed_count} seeds; the spread is their standard deviation.")
    else:
        typer.echo("One seed: pass --seeds 3 to see the spread.")


def _plot_losses(runs: _RunsByVariant, reference: _ReferenceLoss) -> Figure:
    """Plot the training losses, and their differences from the baseline's on the same batches."""
    has_differences = _BASELINE in runs and len(runs) > 1
    figure = Figure(figsize=(11 if has_differences else 6, 4.2), dpi=130, layout="constrained")
    panels = figure.subplots(1, 2 if has_differences else 1, squeeze=False)[0]
    steps = max(len(run.train_losses) for variant in runs for run in runs[variant])
    window_size = max(steps // _POINTS_PER_CURVE, 1)
    for index, (variant, variant_runs) in enumerate(runs.items()):
        has_diverged = any(run.validation_loss is None for run in variant_runs)
        label = f"{variant} (diverged)" if has_diverged else str(variant)
        for run in variant_runs:
            curves = [run.train_losses]
            if has_differences:
                pairs = zip(run.train_losses, runs[_BASELINE][run.seed].train_losses, strict=False)
                curves.append([loss - baseline_loss for loss, baseline_loss in pairs])
            for panel, curve in zip(panels, curves, strict=True):
                centres, means = _average_windows(curve, window_size)
                panel.plot(
                    centres,
                    means,
                    label=None if run.seed else label,
                    color=f"C{index % 10}",
                    linestyle=_LINE_STYLES[index // 10 % len(_LINE_STYLES)],
                    linewidth=1.3,
                    marker="." if len(means) < 5 else "",
                )
    panels[0].axhline(
        reference.loss, color="grey", linestyle="--", linewidth=1, label=reference.model_description
    )
    panels[0].set_title("Training loss, a line for each seed")
    panels[0].legend()
    if has_differences:
        panels[1].set_title(f"Distance from {_BASELINE} on the same batches")
    for panel in panels:
        panel.set(xlabel="step", ylabel=f"nats per {reference.token_unit}")
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.grid(alpha=0.3)
    return figure


def _average_windows(values: list[float], window_size: int) -> tuple[np.ndarray, list[float]]:
    """Return the central step, counted from 1, and the mean of each window of `values`."""
    starts = np.arange(0, len(values), window_size)
    ends = np.minimum(starts + window_size, len(values))
    means = [statistics.fmean(values[start:end]) for start, end in zip(starts, ends, strict=True)]
    return (starts + ends + 1) / 2, means
