import pytest

import jfloat as jf
from jfloat import formats, quantization


def test_repr_of_every_preset_format_and_quantizer_is_short():
    presets = [
        *formats.PRESETS.items(),
        *quantization.PRESETS.items(),
        # The name of a format is also the name of a quantizer.
        *((name, jf.as_quantizer(name)) for name in formats.PRESETS),
    ]
    for name, preset in presets:
        assert len(repr(preset)) < 100
        assert repr(preset).startswith(f"<{type(preset).__name__} {name}")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jf.Quantizer("e4m3", "tensor"), TypeError, "scaling must be .*; got 'tensor'"),
        (lambda: jf.Quantizer("bf16", jf.PerTensor()), ValueError, "scaled format .*; got bf16"),
        (lambda: jf.as_quantizer("ue4m3_nozero"), ValueError, "to NaN, so it cannot be scaled"),
    ],
)
def test_invalid_scaling_or_unscalable_format_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
