"""What does each format do to a trained language model, with no further training?"""

import harness
import language
import numpy as np
from harness import Experiment, Table

import jfloat as jf

QUANTIZERS = {
    "BF16": "bf16",
    "AF16": "af16",
    "FP8, scaled": "e4m3",
    "FP8, unscaled": "e4m3:unscaled",
    "AF8": "af8",
    "INT8": "int8:channel",
    "MXFP8": "mxfp8",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4",
    "NF4": "nf4",
}
# Each has its format's mantissa and a wider range, to separate the effects of range and precision.
CONTROLS = {
    "E4M3 with no overflow": jf.Quantizer(jf.FloatFormat(7, 3, bias=7), None),
    "AF8 with no underflow": jf.Quantizer(jf.AetherFormat(7, 3), None),
}
DIAGNOSED_QUANTIZERS = "FP8, unscaled", "AF8"


def diagnose_operands(
    experiment: Experiment, model: jf.lm.Pretrained, name: str
) -> list[dict[str, object]]:
    window = language.select_windows(experiment, model)[0]
    recipe = jf.Recipe(activation=QUANTIZERS[name], weight=QUANTIZERS[name])
    rows = jf.lm.diagnose(model, window, recipe, context=experiment.context).rows()
    return [row._asdict() | {"quantizer": name} for row in rows if row.quantizer]


def run_experiment(experiment: Experiment) -> None:
    model = language.load_model(experiment)
    names = ["AF8"] if experiment.quick else [*QUANTIZERS]
    quantizers = {name: QUANTIZERS[name] for name in names} | ({} if experiment.quick else CONTROLS)
    recipes = {name: jf.Recipe(quantizer, quantizer) for name, quantizer in quantizers.items()}
    recipes |= {f"{name}, weights": jf.Recipe(weight=QUANTIZERS[name]) for name in names}
    unquantized_perplexity, metrics = language.evaluate_recipes(experiment, model, recipes)
    with_activations: Table = {"float32": {"perplexity": unquantized_perplexity}}
    with_activations |= {name: metrics[name] for name in quantizers}
    weights_only = {name: metrics[f"{name}, weights"] for name in names}

    titles = "Distance from float32", "Largest activation, in the first window"
    figure, (divergence_panel, outlier_panel) = harness.create_panels(*titles, height=4.6)
    divergences = {name: {"weights and activations": metrics[name]["KL"]} for name in quantizers}
    for name in names:
        if (divergence := weights_only[name]["KL"]).mean > 0:
            divergences[name]["weights only"] = divergence
    columns = "weights and activations", "weights only"
    harness.plot_intervals(divergence_panel, divergences, columns, "KL divergence, nats per token")
    divergence_panel.set_xscale("log")

    range_table: Table = {}
    for name in (name for name in DIAGNOSED_QUANTIZERS if name in names):
        rows = experiment.compute_once(
            f"operands of {name}", diagnose_operands, experiment, model, name
        )
        for operand in "activation", "weight":
            operand_rows = [row for row in rows if row["operand"] == operand]
            range_table[f"{name}: {operand}s"] = {
                "largest": max(row["amax"] or np.inf for row in operand_rows),
                "matmuls that saturate": sum(row["saturated"] > 0 for row in operand_rows),
                "mean underflow, %": 100 * np.mean([row["underflow"] for row in operand_rows]),
                "worst underflow, %": 100 * max(row["underflow"] for row in operand_rows),
                "median SQNR, dB": np.median([row["sqnr"] or np.inf for row in operand_rows]),
            }
    amax_by_matmul = {row["name"]: row["amax"] for row in rows if row["operand"] == "activation"}
    for path in "self_attn/q_proj", "self_attn/o_proj", "mlp/up_proj", "mlp/down_proj":
        layers = range(model.config.num_hidden_layers)
        outlier_panel.plot(
            [amax_by_matmul[f"layers/{path}/kernel#{i}"] for i in layers], ".-", label=path
        )
    for name, line_style in ("e4m3", "--"), ("af8", ":"):
        limit = jf.as_format(name).max
        outlier_panel.axhline(
            limit, color="grey", linestyle=line_style, label=f"{name.upper()}'s max"
        )
    outlier_panel.set(xlabel="layer", ylabel="largest magnitude of the input", yscale="log")
    outlier_panel.legend(fontsize=9, ncols=3, loc="upper center", bbox_to_anchor=(0.5, 0.94))
    experiment.write_report(
        figure, with_activations=with_activations, weights_only=weights_only, range=range_table
    )


if __name__ == "__main__":
    harness.main(run_experiment, **language.EVALUATION_OPTIONS)
