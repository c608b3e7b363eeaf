"""What does stochastic rounding gain, how many random bits does it need, and can lanes share?"""

import harness
import jax
import language
import numpy as np
from harness import Experiment, Table, estimate_mean

import jfloat as jf

RANDOM_BITS, LANE_COUNTS, SOURCES = (1, 2, 4, 8), (1, 16, 256), ("hash", "lfsr")
# Variant A is AetherFloat's floor(M + u). With few bits it is biased toward zero, unlike C.
ROUNDINGS: dict[str, str | jf.Stochastic] = {
    "nearest": "nearest_even",
    **{
        f"{bits}-bit, variant {variant}": jf.Stochastic(bits, variant)
        for variant in "AC"
        for bits in RANDOM_BITS
    },
    **{
        f"{lane_count}-lane, {source}": jf.Stochastic(variant="A", shared=lane_count, source=source)
        for source in SOURCES
        for lane_count in LANE_COUNTS
    },
}
QUICK_ROUNDINGS = "nearest", "16-lane, lfsr"
_AF16_ULP = 2.0**-6  # For values from 1 to 4.


def compute_rounding_errors(rounding: str | jf.Stochastic) -> dict[str, float]:
    """Return errors in ULPs of AF16, on 4096 rows of 256 values that are uniform from 1 to 3."""
    x = np.random.default_rng(0).uniform(1, 3, (4096, 256)).astype(np.float32)
    rounded = jf.round(x, "af16", rounding=rounding, key=jax.random.key(0))
    error = (np.asarray(rounded, float) - x) / _AF16_ULP
    return {"bias, steps": round(error.mean(), 4), "noise in a sum, steps": error.sum(1).std()}


def run_experiment(experiment: Experiment) -> None:
    baseline_losses = language.train_from_scratch(experiment, "bf16", "bf16")
    table: Table = {"BF16, float32 weights": {"loss": estimate_mean(baseline_losses)}}
    losses = {}
    for name in QUICK_ROUNDINGS if experiment.quick else ROUNDINGS:
        # The weights have no float32 copy, because rounding matters most in their small updates.
        quantizer = jf.Quantizer("af16", None, ROUNDINGS[name])
        recipe = jf.Recipe("af16", "af16", quantizer)
        losses[name] = language.train_from_scratch(experiment, name, recipe, params=quantizer)
        table[name] = {
            "loss": estimate_mean(losses[name]),
            "over BF16": estimate_mean(losses[name] - baseline_losses),
            **experiment.compute_once(
                f"errors of {name}", compute_rounding_errors, ROUNDINGS[name]
            ),
        }
    sharing_table: Table = {}
    for name in losses:
        unshared_name = f"1-{name.partition('-')[2]}"
        if "lane" in name and name != unshared_name and unshared_name in losses:
            difference = estimate_mean(losses[name] - losses[unshared_name])
            sharing_table[name] = {"over 1 lane": difference}

    titles = "AF16 training: validation loss over BF16's", "The sum of 256 rounding errors"
    figure, (loss_panel, noise_panel) = harness.create_panels(*titles, height=4.6)
    rows = {name: table[name] for name in losses}
    harness.plot_intervals(loss_panel, rows, ["over BF16"], "nats per byte")
    loss_panel.axvline(0, color="grey", linewidth=1)
    harness.plot_intervals(
        noise_panel, rows, ["noise in a sum, steps"], "standard deviation, in steps"
    )
    experiment.write_report(figure, rounding=table, sharing=sharing_table)


if __name__ == "__main__":
    harness.main(run_experiment, **language.TRAINING_OPTIONS)
