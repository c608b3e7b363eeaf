"""The name of a quantizer, an accumulator or a recipe converts back to an equal value."""

import contextlib
import random

import numpy as np
import pytest

import jfloat as jf
from jfloat import formats, quantization
from jfloat.matmuls.recipe import PRESETS

ROUNDING_MODES = [None, "nearest_even", "nearest_away", "toward_zero", "up", "down", "odd"]
ROUNDING_MODES += ["nearest", "nearest_float32"]
BACKWARD_OPERANDS = ["dgrad_gradient", "dgrad_weight", "wgrad_activation", "wgrad_gradient"]


def sample_valid(create):
    """Call `create` until its random arguments are consistent."""
    for _ in range(1000):
        with contextlib.suppress(ValueError):
            return create()
    raise AssertionError("no valid sample in 1000 attempts")


def sample_arguments(rng, **choices):
    """Omit each argument half of the time, and otherwise choose one of its values."""
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}


def sample_magnitudes(rng, shape=()):
    """Return non-negative float32 values with uniformly random bits."""
    return np.random.default_rng(rng.getrandbits(32)).integers(0, 255 << 23, shape, "i4").view("f4")


def sample_format(rng):
    def create_float():
        specials = ["ieee", "fn", "fnuz", "none"]
        flags = dict.fromkeys(["signed", "subnormals", "zero"], (True, True, False))
        options = sample_arguments(rng, bias=range(-3, 20), specials=specials, **flags)
        return jf.FloatFormat(rng.randint(0, 8), rng.randint(0, 10), **options)

    constructors = [
        lambda: rng.choice([*formats.PRESETS.values(), *formats.DTYPES.values()]),
        lambda: jf.as_format(f"binary8p{rng.randint(1, 7)}{rng.choice('su')}{rng.choice('ef')}"),
        create_float,
        lambda: jf.AetherFormat(rng.randint(2, 6), rng.randint(2, 8), rng.randint(0, 20)),
        lambda: jf.IntFormat(
            rng.randint(1, 24), rng.random() < 0.5, fraction_bits=rng.randrange(4)
        ),
        lambda: jf.CodebookFormat([rng.gauss(0, 2) for _ in range(rng.randint(2, 20))]),
    ]
    return sample_valid(rng.choice(constructors))


def sample_rounding(rng):
    if rng.random() < 0.5:
        return rng.choice(ROUNDING_MODES)
    options = {"bits": range(1, 23), "variant": "ABC", "shared": [1, 16, 2**31 - 1]}
    return jf.Stochastic(**sample_arguments(rng, source=["hash", "lfsr"], **options))


def sample_blocks(rng):
    options = sample_arguments(
        rng,
        scale_format=["e8m0", "fp32", "e4m3", sample_format(rng)],
        rule=["floor", "ceil", "even", "rceil", "nearest", "te"],
        tensor_scale=[True],
        reciprocal=[True, False],
        amax=[0, sample_magnitudes(rng)],
        min_amax=[1e-4, sample_magnitudes(rng)],
    )
    return jf.Blocks(rng.choice([1, 32, (1, 16), (16, 1), (128, 128)]), **options)


def sample_quantizer(rng):
    channel_shape = rng.choice([(), (1,), (3, 1), (1, 20), (2, 1, 2)])
    constructors = [
        lambda: None,
        lambda: jf.PerTensor(rng.choice([None, 0, sample_magnitudes(rng)])),
        lambda: jf.PerChannel(rng.choice([None, sample_magnitudes(rng, channel_shape)])),
        lambda: jf.Delayed(rng.choice([16, 1024])),
        *[lambda: sample_blocks(rng)] * 3,
    ]
    create_scaling = rng.choice(constructors)
    return sample_valid(
        lambda: jf.Quantizer(sample_format(rng), create_scaling(), sample_rounding(rng))
    )


def sample_accumulator(rng):
    core = {"products": 8, "fraction_bits": rng.randint(0, 28), "output_bits": rng.randint(0, 23)}
    options = sample_arguments(rng, promote_every=[32, 128])

    def create_format_accumulator():
        choices = {"overflow": ["saturate", "nonfinite"], "chunk": [1, 64], "pairwise": [True]}
        arguments = options | sample_arguments(rng, **choices)
        return jf.FormatAccumulator(sample_format(rng), sample_rounding(rng), **arguments)

    constructors = [
        jf.ExactAccumulator,
        lambda: jf.AetherMAC(rng.randint(2, 24), **options),
        lambda: jf.TensorCore(**core, **options, min_exponent=rng.choice([None, 0, -133])),
        lambda: jf.TensorCore(rng.choice(["a100", "h100"]), **rng.choice([{}, core]), **options),
        *[create_format_accumulator] * 3,
    ]
    return sample_valid(rng.choice(constructors))


def sample_recipe(rng):
    quantizers = [None, "e4m3", "nvfp4", sample_quantizer(rng), sample_quantizer(rng)]
    options = sample_arguments(
        rng,
        **dict.fromkeys(rng.sample(BACKWARD_OPERANDS, rng.randint(0, 4)), quantizers),
        accumulator=[sample_accumulator(rng)],
        backward=["requantize", "reuse"],
        hadamard=[True, False],
        saturate_gradients=[True],
    )
    if rng.random() < 0.25:
        return rng.choice(list(PRESETS.values())).replace(**options)
    return jf.Recipe(*rng.choices(quantizers, k=3), **options)


@pytest.mark.parametrize(
    ("sample", "parse", "sample_count"),
    [
        (sample_quantizer, jf.as_quantizer, 2000),
        (sample_accumulator, jf.as_accumulator, 1000),
        (sample_recipe, jf.as_recipe, 500),
    ],
    ids=["quantizer", "accumulator", "recipe"],
)
def test_name_of_random_value_round_trips(sample, parse, sample_count):
    rng = random.Random(0)
    for _ in range(sample_count):
        value = sample_valid(lambda: sample(rng))
        assert parse(value.name) == value
        assert parse(value.name.upper()) == value


def test_names_of_presets_and_their_operands_round_trip():
    operands = [q for recipe in PRESETS.values() for q in recipe.operands.values() if q]
    for quantizer in (*operands, *quantization.PRESETS.values()):
        assert jf.as_quantizer(quantizer.name) == quantizer
    assert [recipe.name for recipe in PRESETS.values()] == list(PRESETS)


def test_amax_whose_shortest_decimal_is_rounded_twice_round_trips():
    for bits in (0x15AE43FD, 0x15AE43FE):  # Their midpoint is the float64 nearest to 7.038531e-26.
        quantizer = jf.Quantizer("e4m3", jf.PerTensor(np.int32(bits).view(np.float32)))
        assert jf.as_quantizer(quantizer.name) == quantizer


@pytest.mark.parametrize(
    ("parse", "name", "expected"),
    [
        (
            jf.as_quantizer,
            "e4m3:block128,min_amax=0.0001",
            jf.Quantizer("e4m3", jf.Blocks(128, "fp32", min_amax=1e-4)),
        ),
        (
            jf.as_quantizer,
            "int8:channel,amax=[[1.5] [2.0]]:stochastic,bits=8,variant=a,shared=16,source=lfsr",
            jf.Quantizer("int8", jf.PerChannel([[1.5], [2]]), jf.Stochastic(8, "A", 16, "lfsr")),
        ),
        (
            jf.as_quantizer,
            "codebook[-1.0 0.1 1.0]:tensor,amax=3.0",
            jf.Quantizer(jf.CodebookFormat([-1, 0.1, 1]), jf.PerTensor(3)),
        ),
        (
            jf.as_accumulator,
            "bf16:stochastic,bits=4,chunk8",
            jf.FormatAccumulator("bf16", jf.Stochastic(4), chunk=8),
        ),
        (
            jf.as_recipe,
            "mxfp8 / - / mxfp4; wgrad_gradient -; reuse; saturating; summed by exact",
            jf.Recipe(
                "mxfp8",
                None,
                "mxfp4",
                "exact",
                "reuse",
                wgrad_gradient=None,
                saturate_gradients=True,
            ),
        ),
    ],
)
def test_name_has_documented_syntax(parse, name, expected):
    assert parse(name) == expected
    assert expected.name == name


@pytest.mark.parametrize(
    ("parse", "name", "message"),
    [
        (jf.as_quantizer, "e4m3:unscaled,amax=1", "unscaled takes no options; got 'amax=1'"),
        (jf.as_quantizer, "e4m3:delayed,amax=1", "delayed takes no options"),
        (jf.as_quantizer, "e4m3:tensor,rceil", "tensor takes only the option amax=; got 'rceil'"),
        (jf.as_quantizer, "e4m3:tensor,amax=1,amax=2", "takes one amax; got two"),
        (jf.as_quantizer, "e4m3:tensor,amax=big", "amax must be a number .*; got 'big'"),
        (jf.as_quantizer, "e4m3:tensor,amax=[1 2]", "amax must be one number"),
        (jf.as_quantizer, "e4m3:channel,amax=[[1] [2 3]]", "amax must be a number"),
        (jf.as_quantizer, "e4m3:mx32,amax=1", "calibrated amax needs tensor_scale=True"),
        (jf.as_quantizer, "e2m1:block16,e4m3,te", "rule='te' .* got tensor_scale=False"),
        (jf.as_quantizer, "e2m1:block16,e4m3,te,tensor,reciprocal", "got .* reciprocal=True"),
        (jf.as_quantizer, "e4m3:tensor:up,bits=4", "up takes no options; got 'bits=4'"),
        (jf.as_quantizer, "e4m3:tensor:stochastic,bits=4,bits=5", "at most once; got 'bits=5'"),
        (jf.as_quantizer, "e4m3:tensor:stochastic,bits=x", "bits must be an integer; got 'x'"),
        (jf.as_quantizer, "e4m3:tensor:up:down", "unknown rounding 'up:down'"),
        (jf.as_accumulator, "bf16:bits=4", "unknown option 'bits=4'"),
        (jf.as_accumulator, "h100:stochastic,bits=4", "h100 takes products"),
        (jf.as_recipe, "fp8:stochastic", "fp8 is ambiguous"),
        (jf.as_recipe, "mxfp4:unscaled", "takes no suffix"),
        (jf.as_recipe, "e4m3 / e4m3", "must list three quantizers.*; got 2"),
        (jf.as_recipe, "fp8; saturate", "unknown recipe setting 'saturate'; did you mean satur"),
        (jf.as_recipe, "fp8; reuse; requantize", "takes one backward; got two"),
        (jf.as_recipe, "nvfp4; reuse", "conflicts with hadamard"),
    ],
)
def test_name_with_part_that_cannot_take_effect_raises(parse, name, message):
    with pytest.raises(ValueError, match=message):
        parse(name)


def test_repr_omits_long_list_of_amaxes():
    quantizer = jf.Quantizer("int8", jf.PerChannel(np.ones((4096, 1))))
    assert repr(quantizer) == "<Quantizer int8:channel,amax=[...]>"
    assert repr(jf.Recipe(quantizer)) == "<Recipe int8:channel,amax=[...] / - / ->"
