"""Does AF8 fine-tune as well as FP8 and BF16, and does training recover what it loses at first?"""

from collections.abc import Mapping

import harness
import language
import numpy as np
from harness import Experiment, Option, Table, estimate_mean

import jfloat as jf

_SMOOTHING_STEPS = 5


def run_experiment(experiment: Experiment) -> None:
    model = language.load_model(experiment)
    if experiment.context > model.max_context:
        raise ValueError(f"--context must be at most {model.max_context}; got {experiment.context}")
    corpus = jf.lm.Corpus(model.tokenize(experiment.train_text), model.tokenize(experiment.text))
    settings = jf.lm.Settings(
        experiment.steps,
        model.config,
        experiment.batch,
        experiment.context,
        experiment.learning_rate,
        experiment.validation_batches,
    )
    names = ["bf16", "af8"] if experiment.quick else ["bf16", "fp8", "af8"]
    trainers = {n: jf.lm.Trainer(settings, n, corpus, start=model.variables) for n in names}

    def validate_under_each_recipe(variables: Mapping[str, object]) -> dict[str, float]:
        return {name: trainer.validation_loss(variables) for name, trainer in trainers.items()}

    def fine_tune(name: str, seed: int) -> dict[str, object]:
        run, variables = trainers[name].train(seed)
        # This is the control: fine-tuning adapts to the text even if it ignores the format.
        control_losses = validate_under_each_recipe(variables) if name == "bf16" else None
        curve = run.train_losses + [None] * (experiment.steps - len(run.train_losses))
        return {"loss": run.validation_loss, "curve": curve, "quantized afterwards": control_losses}

    initial_losses = experiment.compute_once(
        "before fine-tuning", validate_under_each_recipe, model.variables
    )
    runs = {name: [] for name in names}
    for seed in range(experiment.seeds):
        for name in names:
            runs[name].append(
                experiment.compute_once(f"{name}, seed {seed}", fine_tune, name, seed)
            )

    def collect_field(name: str, key: str) -> np.ndarray:
        return np.array([run[key] for run in runs[name]], float)

    table: Table = {}
    for name in names:
        aware_losses, baseline_losses = collect_field(name, "loss"), collect_field("bf16", "loss")
        control_losses = np.array(
            [run["quantized afterwards"][name] for run in runs["bf16"]], float
        )
        table[name] = {
            "loss before": initial_losses[name],
            "loss after": estimate_mean(aware_losses),
        }
        if name != "bf16":
            table[name] |= {
                "before fine-tuning": initial_losses[name] - initial_losses["bf16"],
                "fine-tuned in BF16": estimate_mean(control_losses - baseline_losses),
                "fine-tuned in the format": estimate_mean(aware_losses - baseline_losses),
                "gain from awareness": estimate_mean(control_losses - aware_losses),
            }
    if "fp8" in names:
        table["af8"]["over FP8"] = estimate_mean(
            collect_field("af8", "loss") - collect_field("fp8", "loss")
        )

    titles = "Training loss", "Training loss over BF16's", "Validation loss over BF16's"
    figure, (loss_panel, difference_panel, validation_panel) = harness.create_panels(*titles)
    window_size = min(_SMOOTHING_STEPS, experiment.steps)
    for index, name in enumerate(names):
        curves = collect_field(name, "curve")
        for panel, values in (
            (loss_panel, curves),
            (difference_panel, curves - collect_field("bf16", "curve")),
        ):
            smoothed = [
                np.convolve(curve, np.ones(window_size) / window_size, "valid") for curve in values
            ]
            steps = np.arange(window_size, experiment.steps + 1)
            lines = panel.plot(steps, np.transpose(smoothed), color=f"C{index}", linewidth=1)
            lines[0].set_label(name)
            panel.set(
                xlabel=f"step (mean of {window_size}; a line for each seed)",
                ylabel="nats per token",
            )
    loss_panel.legend()
    # The default colours denote recipes in the other panels.
    validation_panel.set_prop_cycle(color=["grey", "purple", "black"])
    columns = "before fine-tuning", "fine-tuned in BF16", "fine-tuned in the format"
    harness.plot_intervals(
        validation_panel, {n: table[n] for n in names[1:]}, columns, "nats per token"
    )
    experiment.write_report(figure, recipe=table)


if __name__ == "__main__":
    harness.main(
        run_experiment,
        model=language.MODEL,
        train_text=language.TRAIN_TEXT,
        text=language.TEST_TEXT,
        steps=Option(50, 4, "training steps"),
        seeds=Option(3, 2, "runs of each recipe, which differ in their batches and noise"),
        batch=Option(2, 2, "windows in a step"),
        context=Option(128, 32, "tokens in a window"),
        learning_rate=Option(2e-4, 1e-3, "the peak learning rate"),
        validation_batches=Option(16, 2, "batches of the text to evaluate on"),
    )
