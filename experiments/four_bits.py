"""Which four-bit format is best, on a trained model's weights and in training?"""

import harness
import jax
import language
from flax.traverse_util import flatten_dict
from harness import Experiment, Table, estimate_mean

import jfloat as jf

# The first five have NF4's scales, a float32 for 64 elements, and differ only in their values.
QUANTIZERS = {
    **{name.upper(): f"{name}:block64" for name in ("e3m0", "e2m1", "e1m2", "e0m3")},
    "NF4": "nf4",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4",
}


def compute_weight_sqnr(model: jf.lm.Pretrained, quantizer: str) -> float:
    """Return the SQNR over all the projections, with each layer quantized as a separate tensor."""
    stacks = flatten_dict(model.variables["params"]["layers"])
    kernels = [list(jax.device_get(x)) for path, x in stacks.items() if path[-1] == "kernel"]
    return jf.error_stats(kernels, quantizer, axis=0).sqnr


def run_experiment(experiment: Experiment) -> None:
    model = language.load_model(experiment)
    names = ["E2M1"] if experiment.quick else [*QUANTIZERS]
    recipes = {name: jf.Recipe(weight=QUANTIZERS[name]) for name in names}
    unquantized_perplexity, weight_table = language.evaluate_recipes(experiment, model, recipes)
    for name in names:
        sqnr = experiment.compute_once(
            f"weights in {name}", compute_weight_sqnr, model, QUANTIZERS[name]
        )
        weight_table[name]["SQNR, dB"] = sqnr

    baseline_losses = language.train_from_scratch(experiment, "fp32", "fp32")
    training_table: Table = {}
    for name in names:
        losses = language.train_from_scratch(experiment, name, QUANTIZERS[name])
        training_table[name] = {
            "loss": estimate_mean(losses),
            "added": estimate_mean(losses - baseline_losses),
        }

    titles = "The weights' error", "Loss added by quantized weights", "Loss added in training"
    figure, (sqnr_panel, weight_panel, training_panel) = harness.create_panels(*titles, height=3.4)
    harness.plot_intervals(sqnr_panel, weight_table, ["SQNR, dB"], "SQNR, dB")
    harness.plot_intervals(weight_panel, weight_table, ["added loss"], "nats per token")
    harness.plot_intervals(training_panel, training_table, ["added"], "nats per byte")
    experiment.write_report(
        figure,
        weights={"float32": {"perplexity": unquantized_perplexity}} | weight_table,
        training={"float32": {"loss": estimate_mean(baseline_losses)}} | training_table,
    )


if __name__ == "__main__":
    harness.main(run_experiment, **language.EVALUATION_OPTIONS, **language.TRAINING_OPTIONS)
