import shutil
import subprocess

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jfloat as jf
from tests.oracle import INF, NAN, assert_bits_equal

X = np.random.default_rng(0).normal(size=(2, 5, 7)).astype(np.float32)
NAMES = ["int", "a.b", "a_b", "a_b_shape", "9", "", '*/"\\\n#error ??/', "é\0%s1", "tensors"]
QUANTIZERS = ["e4m3", "int8:channel", "e5m2:block2x3", "af8", "mxfp8", "int8:unscaled"]
PROGRAM = """
#include <stdio.h>
#include "HEADER"
#include "HEADER"
int main(int count, char **arguments) {
    FILE *raw = fopen(arguments[count - 1], "rb");
    for (const jfloat_tensor *const *t = jf_1_model_tensors; *t; t++) {
        for (const char *c = (*t)->name; *c; c++) printf("%02x", (unsigned char)*c);
        printf(":");
        fseek(raw, (long)(*t)->offset, SEEK_SET);
        for (size_t i = 0; i < (*t)->size; i++) {
            uint8_t code = (*t)->codes ? (*t)->codes[i] : (uint8_t)fgetc(raw);
            printf(" %a", jfloat_value(*t, i, code));
        }
        printf("\\n");
    }
    for (int i = 0; i < 4; i++) printf("%a ", jf_1_model_bias[i]);
    return jf_1_model_count[0] != INT64_MIN || jf_1_model_bias_shape[0] != 4;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("layout", "header"), [("c", "1 model.x"), ("raw", "1 model.x.h")])
def test_c_program_reads_same_values_under_any_tensor_name(tmp_path, layout, header):
    weights = [jf.quantize(X, name, axis=1) for name in QUANTIZERS]
    weights += [jf.quantize(x, "e4m3") for x in (1.5, X[:0], X * 1e-38)]
    tree, bias = dict(zip(NAMES, weights, strict=True)), np.float32([0.1, -INF, NAN, 1e-45])
    unquantized = {
        "bias": bias,
        "count": np.int64(-(2**63)),
        "half": jnp.ones(2, jnp.bfloat16),
        "on": True,
    }
    jf.export(tmp_path / "1 model.x", tree | unquantized, layout)
    (tmp_path / "main.c").write_text(PROGRAM.replace("HEADER", header))
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    *weight_lines, bias_line = subprocess.check_output(
        ["./main", "1 model.x"], cwd=tmp_path, text=True
    ).splitlines()
    for line, (name, weight) in zip(weight_lines, tree.items(), strict=True):
        printed_name, values = line.split(":")
        assert bytes.fromhex(printed_name).decode() == name.partition("\0")[0]
        expected = np.ravel(jf.dequantize(weight))
        assert np.isfinite(expected).all()
        assert_bits_equal([*map(float.fromhex, values.split())], expected)
    assert_bits_equal([*map(float.fromhex, bias_line.split())], bias)


def test_raw_file_has_only_row_major_codes(tmp_path):
    first, second = jf.quantize(X, "e4m3:unscaled", axis=0), jf.quantize([-127, 1], "int8")
    jf.export(tmp_path / "w.bin", [first, X, second], "raw")
    expected = X.astype(ml_dtypes.float8_e4m3fn).tobytes() + b"\x81\1"
    assert (tmp_path / "w.bin").read_bytes() == expected


@pytest.mark.parametrize(
    ("make_tree", "message"),
    [
        (lambda: jf.quantize(X, "mxfp4"), "one byte for each element"),
        (lambda: jf.quantize([1, NAN], "int8"), "has NaN or Inf"),
        (lambda: X, "has no QuantizedArray"),
    ],
)
def test_unsupported_tree_raises_and_writes_nothing(tmp_path, make_tree, message):
    with pytest.raises(ValueError, match=message):
        jf.export(tmp_path / "w.bin", make_tree(), "raw")
    assert not list(tmp_path.iterdir())
