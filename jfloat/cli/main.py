"""The entry point, and the options of each command.

The commands' modules are imported lazily, so that --help does not load JAX.
"""

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any, override
lazy from importlib.metadata import version

import typer
from typer.core import TyperGroup

lazy from jfloat.cli.compare import run_compare
lazy from jfloat.cli.eval import run_eval
lazy from jfloat.cli.formats import run_formats
lazy from jfloat.cli.inspect import run_inspect
lazy from jfloat.cli.pack import run_pack
lazy from jfloat.cli.round import run_round
lazy from jfloat.cli.show import run_show
lazy from jfloat.cli.unpack import run_unpack
lazy from jfloat.cli.verify import run_verify


def main() -> None:
    # Ctrl-C ends the process immediately. A KeyboardInterrupt would wait for the running kernel,
    # and can be discarded while JAX is imported.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app()


class _CommandGroup(TyperGroup):
    """Reports a full disk or an out-of-memory error in one line, for any command."""

    @override
    def main(self, *args: Any, **kwargs: Any) -> object:
        try:
            return super().main(*args, **kwargs)
        except OSError as error:
            # Otherwise Python fails again at exit, when it flushes the buffered output.
            with contextlib.suppress(OSError):
                sys.stdout.close()
            sys.exit(f"error: {error}")
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "out of memory" not in str(error).lower():
                raise
            sys.exit("error: out of memory: use a smaller model, --batch or --context")


app = typer.Typer(
    cls=_CommandGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Rich's help truncates names in a narrow terminal, and shows a type for flags.
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(", ".join(f"{name} {version(name)}" for name in ("jfloat", "jax", "flax")))
        raise typer.Exit


@app.callback()
def handle_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the versions and exit."),
    ] = False,
) -> None:
    """Emulate low-precision number formats bit for bit, and train Flax models in them."""


_RECIPE_HELP = (
    "fp32, tf32, bf16, fp16, fp8, fp8_blockwise, mxfp8, mxfp4, nvfp4, af8, af16{}, or a quantizer "
    "like e3m2."
)
# Typer does not resolve `type` aliases, so these are assignments.
TextOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="UTF-8 text.",
        show_default="Python's language reference",
        readable=False,
    ),
]
AccumulatorOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The matmuls' accumulator: h100, h100:promote128, aether, bf16:pairwise, exact...",
        show_default="float32",
    ),
]
SeedOption = Annotated[
    int, typer.Option(metavar="N", min=0, max=2**31 - 1, help="The stochastic rounding seed.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only the results, as JSON.")]


@app.command()
def compare(
    recipes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RECIPE",
            help=_RECIPE_HELP.format(", fp8_delayed"),
            show_default="fp32 fp8 mxfp4 af8",
        ),
    ] = None,
    text: TextOption = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="MODEL",
            help="Fine-tune this Llama-family model: NAME or NAME@REVISION on Hugging Face, or a "
            "directory.",
            show_default="a small new model",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=10**7,
            help="Training steps in each run.",
            show_default="400, or 40 with --from",
        ),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=4096,
            help="Windows of text in each step.",
            show_default="12, or 4 with --from",
        ),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=8192, help="Tokens in each window.", show_default="64"
        ),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="The peak learning rate.",
            show_default="0.0015, or 0.0001 with --from",
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(metavar="N", min=1, max=1000, help="Runs for each recipe.")
    ] = 2,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="DIR",
            help="The directory for loss.png and runs.json.",
            show_default="jfloat-results/DATE-TIME",
            readable=False,
        ),
    ] = None,
    as_json: JsonOption = False,
    params: Annotated[
        str | None,
        typer.Option(
            metavar="QUANTIZER",
            help="Store the weights in this quantizer, such as bf16, with no float32 copy.",
        ),
    ] = None,
    moments: Annotated[
        str | None,
        typer.Option(
            metavar="QUANTIZER", help="Store AdamW's moments in this quantizer, such as mxfp8."
        ),
    ] = None,
    loss_scale: Annotated[
        str | None,
        typer.Option(
            metavar="N|dynamic", help="Loss scaling, for recipes with unscaled gradients."
        ),
    ] = None,
    accumulator: AccumulatorOption = None,
    diagnose: Annotated[
        bool, typer.Option("--diagnose", help="List and plot each recipe's worst operands.")
    ] = False,
) -> None:
    """Train one language model under each recipe, from the same weights and batches."""
    run_compare(
        recipes or ["fp32", "fp8", "mxfp4", "af8"],
        text_path=text,
        model_name=model,
        steps=steps,
        batch=batch,
        context=context,
        learning_rate=learning_rate,
        seed_count=seeds,
        output_directory=output_directory or Path("jfloat-results", time.strftime("%Y%m%d-%H%M%S")),
        as_json=as_json,
        params=params,
        moments=moments,
        loss_scale=loss_scale,
        accumulator=accumulator,
        diagnose=diagnose,
    )


@app.command("eval")
def evaluate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A Llama-family model: NAME or NAME@REVISION on Hugging Face, such as "
            "HuggingFaceTB/SmolLM2-135M, or a directory.",
        ),
    ],
    recipes: Annotated[list[str], typer.Argument(metavar="RECIPE", help=_RECIPE_HELP.format(""))],
    text: TextOption = None,
    tokens: Annotated[
        int, typer.Option(metavar="N", min=2, max=10**8, help="Use the text's first N tokens.")
    ] = 8192,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=2, max=8192, help="Tokens in each window.", show_default="1024"
        ),
    ] = None,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Leave the activations in float32.")
    ] = False,
    rule: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB=RECIPE",
            help="Override the recipe of some matmuls, as in '*down_proj*=fp8' or '*#0=none'. "
            "Repeatable.",
        ),
    ] = None,
    accumulator: AccumulatorOption = None,
    seed: SeedOption = 0,
    diagnose: Annotated[
        bool, typer.Option("--diagnose", help="List each recipe's worst operands.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Measure a trained model's perplexity and KL divergence under each recipe."""
    run_eval(
        model,
        recipes,
        text_path=text,
        max_tokens=tokens,
        context=context,
        weights_only=weights_only,
        rule_options=rule or [],
        accumulator=accumulator,
        seed=seed,
        diagnose=diagnose,
        as_json=as_json,
    )


@app.command()
def formats() -> None:
    """List the named formats with their bits, range, precision and specials."""
    run_formats()


BiasOption = Annotated[
    int | None, typer.Option(metavar="N", help="Override the format's exponent bias.")
]


@app.command()
def show(
    format: Annotated[str, typer.Argument(metavar="FORMAT", help="A name, such as e2m1 or af8.")],
    bias: BiasOption = None,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Plot the values and their error.", readable=False),
    ] = None,
) -> None:
    """Print a format's codes and values, or a summary if it has more than 8 bits."""
    run_show(format, bias, plot)


# Otherwise a negative number would be parsed as an option.
@app.command("round", context_settings={"ignore_unknown_options": True})
def round_values(
    values: Annotated[
        list[str], typer.Argument(metavar="VALUE", help="Such as -0.3, 1e-3, 0x1.8p3 or inf.")
    ],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="A name, such as e4m3.")],
    bias: BiasOption = None,
    rounding: Annotated[
        str | None,
        typer.Option(
            metavar="MODE",
            help="nearest_even, nearest_away, toward_zero, up, down, odd or stochastic.",
            show_default="the format's rounding to nearest",
        ),
    ] = None,
    overflow: Annotated[
        str, typer.Option(metavar="RULE", help="auto, saturate or nonfinite.")
    ] = "auto",
    seed: SeedOption = 0,
) -> None:
    """Round numbers to a format, and print each one's result, code and error."""
    run_round(values, format_name=to, bias=bias, rounding=rounding, overflow=overflow, seed=seed)


@app.command()
def verify(
    formats: Annotated[
        list[str] | None,
        typer.Argument(metavar="FORMAT", show_default="every type of ml_dtypes"),
    ] = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Try all 2^32 float32 inputs, which takes minutes.")
    ] = False,
) -> None:
    """Check round, encode and decode against ml_dtypes on this device. Exit 1 if any differ."""
    run_verify(formats or [], exhaustive)


InputArgument = Annotated[
    Path,
    typer.Argument(
        metavar="IN", help="A safetensors file, or a Hugging Face directory.", readable=False
    ),
]
OutputArgument = Annotated[
    Path, typer.Argument(metavar="OUT", help="The file to write.", readable=False)
]


@app.command()
def pack(
    input_path: InputArgument,
    output_path: OutputArgument,
    to: Annotated[
        str, typer.Option(metavar="QUANTIZER", help="Such as e4m3, int8:channel, mxfp4 or nf4.")
    ],
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Tensors not to quantize, as in '*embed*'. Repeatable."),
    ] = None,
    layout: Annotated[
        str,
        typer.Option(metavar="NAME", help="jfloat, gpt-oss, modelopt, deepseek, c or raw."),
    ] = "jfloat",
    axis: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="The contracted axis: first, last or a number.",
            show_default="the layer's inputs",
        ),
    ] = None,
    vectors: Annotated[
        bool, typer.Option("--vectors", help="Quantize vectors too, such as biases and norms.")
    ] = False,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Quantize a checkpoint's matrices, and print the size and error of each."""
    run_pack(
        input_path,
        output_path,
        quantizer_name=to,
        keep_globs=keep or [],
        layout=layout,
        axis_option=axis,
        include_vectors=vectors,
        seed=seed,
        as_json=as_json,
    )


@app.command()
def unpack(
    input_path: InputArgument,
    output_path: OutputArgument,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="Round the unpacked tensors to float32, bfloat16 or float16.",
            show_default="a type that holds every value exactly",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB",
            help="Tensors to copy as they are stored. Repeatable.",
        ),
    ] = None,
) -> None:
    """Write a checkpoint with each quantized tensor replaced by its values."""
    run_unpack(input_path, output_path, dtype, keep or [])


@app.command()
def inspect(
    input_path: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A safetensors file, or a Hugging Face directory.", readable=False
        ),
    ],
    as_json: JsonOption = False,
) -> None:
    """List a checkpoint's tensors with their shapes, formats and sizes, without loading them."""
    run_inspect(input_path, as_json)


for _command in app.registered_commands:  # Otherwise the list of commands truncates these.
    _command.short_help = _command.callback.__doc__
