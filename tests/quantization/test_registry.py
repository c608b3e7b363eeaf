import jax.numpy as jnp
import pytest

import jfloat as jf


def test_parsed_quantizer_equals_one_from_public_constructors():
    assert jf.as_quantizer("mxfp4") == jf.Quantizer("e2m1", jf.Blocks(32, "e8m0", "floor"))
    assert jf.as_quantizer("af8:tensor") == jf.Quantizer("af8", jf.PerTensor())


@pytest.mark.parametrize(
    ("name", "quantizer"),
    [
        ("NVFP4", jf.Quantizer("e2m1", jf.Blocks(16, "e4m3", tensor_scale=True, reciprocal=True))),
        ("nf4", jf.Quantizer("nf4", jf.Blocks(64, "fp32", reciprocal=True), "nearest_float32")),
        ("mxint8", jf.Quantizer(jf.IntFormat(8, fraction_bits=6), jf.Blocks((1, 32)))),
        ("int8:Channel", jf.Quantizer("int8", jf.PerChannel())),
        ("nf4:block7", jf.Quantizer("nf4", jf.Blocks(7, "fp32"))),
        ("e4m3:mx2x8,even:up", jf.Quantizer("e4m3", jf.Blocks((2, 8), rule="even"), "up")),
        ("int4:block32,fp16,rceil", jf.Quantizer("int4", jf.Blocks(32, jnp.float16, "rceil"))),
    ],
)
def test_name_round_trips(name, quantizer):
    assert jf.as_quantizer(name) == quantizer
    assert quantizer.name == name.lower()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("e4m3:chanel", "unknown scaling 'chanel'; did you mean channel"),
        ("e4m3:block0", r"size must be from 1 to \d+; got 0"),
        ("e4m3:block8,ceil,floor", "takes one rule; got two"),
        ("e4m3:mx8,e4m3", "takes one scale_format; got two"),
        ("e4m3:block8,tnsor", "unknown block option 'tnsor'; did you mean tensor"),
        ("mxfp4:channel", "takes no suffix; .* start from 'e2m1:mx32'"),
    ],
)
def test_invalid_name_raises(name, message):
    with pytest.raises(ValueError, match=message):
        jf.as_quantizer(name)
