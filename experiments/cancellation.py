"""What is the error of a long sum that cancels, in AetherFloat's MAC, tensor cores and float32?"""

import functools
import math

import harness
import jax
import numpy as np
from harness import Experiment, Option, Table

import jfloat as jf

# For each operand format: an accumulator's name and its input format. E5M2 holds every AF8 value
# and bfloat16 every AF16 value, so all accumulators sum identical products.
ACCUMULATORS = {
    "af8": {
        "AetherFloat, 8 bits": ("aether:mantissa_bits8", "af8"),
        "AetherFloat, 16 bits": ("aether", "af8"),
        "AetherFloat, 24 bits": ("aether:mantissa_bits24", "af8"),
        "Ada FP8": ("ada", "e5m2"),
        "H100 FP8": ("h100", "e5m2"),
        "H100 FP8, promoted": ("h100:promote128", "e5m2"),
        "V100 FP16": ("v100", "fp16"),
        "float32": ("fp32", "af8"),
    },
    "af16": {
        "AetherFloat, 16 bits": ("aether", "af16"),
        "AetherFloat, 24 bits": ("aether:mantissa_bits24", "af16"),
        "A100 BF16": ("a100", "bf16"),
        "H100 BF16": ("h100", "bf16"),
        "float32": ("fp32", "af16"),
    },
}
QUICK_ACCUMULATORS = "AetherFloat, 16 bits", "float32"
SHIFTS = np.arange(11)
_HIGH_CONDITION_SHIFT = 3


@functools.cache
def generate_dot_products(
    operand_format: str, length: int, trial_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each shift and trial, return a, b, their exact dot product, and its condition number.

    Half of the products cancel in pairs. The others are positive, and 4^shift times smaller.
    """
    rng = np.random.default_rng(length)
    paired = rng.normal(0, 64, (2, len(SHIFTS), trial_count, length // 4))
    positive = np.abs(rng.normal(0, 64, (2, len(SHIFTS), trial_count, length // 2)))
    positive /= 2.0 ** SHIFTS[:, None, None]
    paired, positive = (np.asarray(jf.round(x, operand_format), float) for x in (paired, positive))
    factors = np.concatenate([paired, [paired[0], -paired[1]], positive], -1)
    order = rng.random((1, *factors.shape[1:])).argsort(-1)
    a, b = np.take_along_axis(factors, order, -1)
    exact = np.apply_along_axis(math.fsum, -1, a * b)
    return a.astype(np.float32), b.astype(np.float32), exact, np.abs(a * b).sum(-1) / exact


def compute_errors(
    operand_format: str, accumulator_label: str, length: int, trial_count: int
) -> dict[str, np.ndarray]:
    """For each shift, return the median condition number and the RMS relative error."""
    name, input_format = ACCUMULATORS[operand_format][accumulator_label]
    a, b, exact, condition = generate_dot_products(operand_format, length, trial_count)
    mma = functools.partial(jf.as_accumulator(name).mma, formats=(input_format, input_format))
    sums = jax.jit(jax.vmap(mma))(a.reshape(-1, 1, length), b.reshape(-1, length, 1))
    error = np.asarray(sums, float).reshape(exact.shape) / exact - 1
    return {"condition": np.median(condition, 1), "error": np.sqrt((error**2).mean(1))}


def run_experiment(experiment: Experiment) -> None:
    if experiment.longest < 16:
        raise ValueError(f"--longest must be at least 16; got {experiment.longest}")
    lengths = [4**n for n in range(2, 32) if 4**n <= experiment.longest]
    middle_length = min(lengths[-1], 1024)
    table_cases = [(middle_length, 0), (lengths[-1], 0)]
    table_cases += [(middle_length, shift) for shift in (3, 6, 9)]
    all_labels = list(dict.fromkeys(label for group in ACCUMULATORS.values() for label in group))
    titles = "Condition number 2", "Condition number 65", f"{middle_length} products"
    figure, panels = harness.create_panels(*titles, height=4.6)

    table: Table = {}
    for operand_format, accumulators in ACCUMULATORS.items():
        for accumulator_label in QUICK_ACCUMULATORS if experiment.quick else accumulators:
            label = f"{operand_format.upper()}: {accumulator_label}"
            errors, conditions = {}, {}
            for length in lengths:
                arguments = operand_format, accumulator_label, length, experiment.trials
                result = experiment.compute_once(f"{label}, {length}", compute_errors, *arguments)
                errors[length] = np.array(result["error"], float)
                conditions[length] = result["condition"]
            table[label] = {
                f"K {length}, condition {4**shift + 1}": float(f"{errors[length][shift]:.2g}")
                for length, shift in table_cases
            }
            style = {
                "color": f"C{all_labels.index(accumulator_label)}",
                "linestyle": "-" if operand_format == "af8" else ":",
            }
            errors_by_shift = np.transpose(list(errors.values()))
            curves = (
                (lengths, errors_by_shift[0]),
                (lengths, errors_by_shift[_HIGH_CONDITION_SHIFT]),
                (conditions[middle_length], errors[middle_length]),
            )
            for panel, (x, y) in zip(panels, curves, strict=True):
                panel.loglog(x, np.where(y > 0, y, np.nan), marker=".", label=label, **style)
                panel.set(xlabel="products", ylim=(1e-9, 1e2))
    panels[0].set(ylabel="relative error (not drawn where the sums are exact)")
    panels[-1].set(xlabel="condition number")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize=9)
    experiment.write_report(figure, relative_error=table)


if __name__ == "__main__":
    harness.main(
        run_experiment,
        longest=Option(16_384, 16, "products in the longest sum"),
        trials=Option(128, 8, "sums for each length and condition number"),
    )
