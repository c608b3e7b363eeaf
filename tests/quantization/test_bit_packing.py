import numpy as np
import pytest

import jfloat as jf
from tests import oracle
from tests.oracle import assert_bits_equal


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 7, 12, 19, 24])
def test_each_row_is_packed_as_byte_aligned_bit_stream(bits):
    codes = np.random.default_rng(0).integers(0, 2**bits, (3, 13))
    for axis in (0, 1):
        packed = jf.quantize(np.float32(codes), f"uint{bits}:unscaled", axis=axis)
        expected = [oracle.pack_codes(row, bits) for row in np.moveaxis(codes, axis, 1)]
        assert np.moveaxis(packed.codes, axis, 1).tolist() == expected
        assert_bits_equal(jf.dequantize(packed), codes)
