import pytest

import jfloat as jf


@pytest.mark.parametrize(
    ("name", "accumulator"),
    [
        ("h100:promote128", jf.TensorCore("H100", promote_every=128)),
        ("ada:min_exponent-20", jf.TensorCore("ada", min_exponent=-20)),
        ("aether:mantissa_bits8", jf.AetherMAC(8)),
        (
            "bf16:up,saturate,chunk8",
            jf.FormatAccumulator("bf16", "up", overflow="saturate", chunk=8),
        ),
        ("exact", jf.ExactAccumulator()),
    ],
)
def test_name_round_trips(name, accumulator):
    assert jf.as_accumulator(name.upper()) == accumulator
    assert accumulator.name == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("h200", "unknown accumulator 'h200'; did you mean"),
        ("h100:pairwise", "h100 takes products, .*; got 'pairwise'"),
        ("exact:promote8", "exact takes no options; got 'promote8'"),
        ("bf16:up,down", "each at most once; got 'down'"),
        ("bf16:chunk0", r"chunk must be from 1 to \d+; got 0"),
        ("bf16:chunk8,pairwise", "chunk and pairwise are mutually exclusive"),
        ("e8m0", "format must have a zero .*; got e8m0"),
        ("core:products4", "TensorCore needs either gpu"),
    ],
)
def test_invalid_name_raises(name, message):
    with pytest.raises(ValueError, match=message):
        jf.as_accumulator(name)
