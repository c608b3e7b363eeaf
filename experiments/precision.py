"""How precise is each format at each magnitude, and does AF16 lose 3.04 dB to bfloat16?"""

import harness
import numpy as np
from harness import Experiment, Option, Table, estimate_mean

import jfloat as jf

FORMATS = """
    fp32 tf32 fp16 bf16 af16 e4m3 e5m2 af8 hif8 binary8p4se binary8p3se e8m0 int8 uint8
    e3m2 e2m3 e3m0 e2m1 e1m2 e0m3 nf4 int4 uint4
""".split()  # noqa: SIM905
EXPONENTS = np.arange(-26, 20)
WOBBLE_EXPONENTS = np.arange(-2, 4, 0.125)
# A binary format, an AetherFloat, and an exponent that is within the normal range of both.
COMPARISONS = ("bf16", "af16", 20), ("e5m2", "af8", 12)


def compute_relative_errors(x: np.ndarray, format: str) -> np.ndarray:
    return np.abs(np.asarray(jf.round(x, format, overflow="saturate"), float) - x) / x


def compute_sqnr_by_magnitude(format: str, exponents: np.ndarray, sample_count: int) -> np.ndarray:
    """Sample from each exponent to the next, in float64 so that float32 has an error too."""
    jitter = np.random.default_rng(0).random(sample_count)
    offsets = (np.arange(sample_count) + jitter) / sample_count
    x = 2.0 ** (exponents[:, None] + offsets * (exponents[1] - exponents[0]))
    return -10 * np.log10((compute_relative_errors(x, format) ** 2).mean(1))


def compute_sqnr_loss(
    binary: str, aether: str, max_exponent: int, sample_count: int
) -> dict[str, np.ndarray]:
    """Return AetherFloat's loss in decibels, on ten sets of magnitudes within 2^±max_exponent."""
    shape = 10, 10 * sample_count
    x = 2.0 ** np.random.default_rng(0).uniform(-max_exponent, max_exponent, shape)
    binary_errors, aether_errors = (compute_relative_errors(x, name) for name in (binary, aether))
    power_ratio = (aether_errors**2).mean(1) / (binary_errors**2).mean(1)
    return {
        "mean of each sample's dB": 20 * np.log10(aether_errors / binary_errors).mean(1),
        "ratio of error powers, dB": 10 * np.log10(power_ratio),
    }


def run_experiment(experiment: Experiment) -> None:
    def measure_sqnr(label: str, format: str, exponents: np.ndarray) -> list[float | None]:
        arguments = format, exponents, experiment.samples
        return experiment.compute_once(label, compute_sqnr_by_magnitude, *arguments)

    names = ["bf16", "af16", "e4m3"] if experiment.quick else FORMATS
    sqnr = np.array([measure_sqnr(name, name, EXPONENTS) for name in names], float)
    loss_table: Table = {}
    for binary, aether, max_exponent in COMPARISONS:
        label = f"{aether} against {binary}"
        losses = experiment.compute_once(
            label, compute_sqnr_loss, binary, aether, max_exponent, experiment.samples
        )
        loss_table[label] = {name: estimate_mean(losses[name]) for name in losses}

    titles = "SQNR in dB with no scale; blank under 3 dB", "AetherFloat's wobble"
    figure, (range_panel, wobble_panel) = harness.create_panels(*titles, height=5)
    edges = np.append(EXPONENTS, EXPONENTS[-1] + 1), np.arange(len(names) + 1) - 0.5
    mesh = range_panel.pcolormesh(*edges, np.where(sqnr < 3, np.nan, sqnr), cmap="turbo", vmax=75)
    figure.colorbar(mesh, extend="max")
    range_panel.grid(False)
    range_panel.set_yticks(range(len(names)), names, fontsize=9)
    range_panel.set(xlabel="log2 of the magnitude", ylim=(len(names) - 0.5, -0.5))
    for name, line_style in ("bf16", "-"), ("af16", "--"):
        curve = measure_sqnr(f"{name}, finely", name, WOBBLE_EXPONENTS)
        wobble_panel.plot(WOBBLE_EXPONENTS + 1 / 16, curve, line_style, label=name)
    wobble_panel.set(xlabel="log2 of the magnitude", ylabel="SQNR, dB")
    wobble_panel.legend()

    format_table: Table = {}
    for name, format_sqnr in zip(names, sqnr, strict=True):
        best_exponents = EXPONENTS[format_sqnr > format_sqnr.max() - 7]
        format_table[name] = {
            "best SQNR, dB": round(format_sqnr.max(), 1),
            "within 7 dB of it": f"2^{best_exponents.min()} to 2^{best_exponents.max() + 1}",
        }
    experiment.write_report(figure, format=format_table, loss=loss_table)


if __name__ == "__main__":
    harness.main(run_experiment, samples=Option(20_000, 500, "samples in each range of magnitudes"))
