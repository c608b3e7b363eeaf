"""jfloat's own layout, as docs/files.md specifies it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jfloat as jf
from tests.checkpoint.helpers import X, assert_trees_identical, save_and_load
from tests.checkpoint.raw_safetensors import read_raw, write_raw
from tests.oracle import INF, NAN, assert_bits_equal

KEY = jax.random.key(7)
VERSION_1_FILE = Path(__file__).with_name("version1.safetensors")


def test_round_trip_preserves_bits_of_quantized_and_ordinary_arrays(path):
    names = ["nvfp4", "nf4", "mxfp6", "e5m2", "int4:unscaled", "af16", "e3m4b5:mx2x8,even:up"]
    tree = {name: jf.quantize(X, name, axis=0) for name in names}
    tree["calibrated"] = jf.quantize(X, jf.calibrate(X, "int8:channel"))
    codebook = jf.CodebookFormat([2, -1, 0.1])
    stochastic = jf.Quantizer(codebook, jf.PerTensor(), jf.Stochastic(3, "B", 4))
    tree["scalar_and_empty"] = [jf.quantize(x, stochastic, key=KEY) for x in (1.5, X[:0])]
    tree["keys"] = [KEY, jax.random.split(jax.random.key(1, impl="rbg")), jax.random.PRNGKey(2)]
    dtypes = [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e3m4, jnp.int4, bool, jnp.complex64]
    tree["arrays"] = [jnp.asarray(X.T.astype(dtype)) for dtype in dtypes] + [jnp.zeros((0, 2))]
    assert_trees_identical(save_and_load(path, tree), tree)


def test_colliding_tensor_names_are_made_unique(path):
    tree = {"a/b": jnp.ones(1), "a": {"b": jnp.ones(2)}, "__metadata__": jnp.ones(3)}
    tree |= {"w.codes": jnp.ones(4), "w": jf.quantize(X, "mxfp4")}
    assert_trees_identical(save_and_load(path, tree), tree)


@dataclass(frozen=True)
class GeometricFormat(jf.TableFormat):
    name = "e2m1"  # A built-in name, which must not be loaded as the built-in format.

    def values(self):
        return np.float32([0, 1, 4, 16, NAN, -1, -4])

    def boundary(self, lower, upper):
        low, high = self.values()[[lower, upper]]
        return (2 * low if low > 0 else (low + high) / 2), lower


def test_custom_table_format_decodes_and_rounds_without_its_class(path):
    packed = jf.quantize([0.4, 2.1, 7.9, -9, NAN], jf.Quantizer(GeometricFormat(), None))
    loaded = save_and_load(path, packed)
    assert not isinstance(loaded.quantizer.format, GeometricFormat)
    assert_bits_equal(jf.dequantize(save_and_load(path, loaded)), [0, 4, 4, -4, NAN])
    assert jf.fake_quantize([2, 2.1, 8.1], loaded.quantizer).tolist() == [1, 4, 16]
    assert jf.load(path, like=packed).quantizer == packed.quantizer


def test_other_custom_format_only_decodes(path):
    class CustomFloat(jf.FloatFormat):
        pass

    loaded = save_and_load(path, jf.quantize([1.3, -INF], jf.Quantizer(CustomFloat(5, 2), None)))
    assert jf.dequantize(loaded).tolist() == [1.25, -INF]
    with pytest.raises(ValueError, match="not its rounding"):
        jf.fake_quantize(1.0, loaded.quantizer)
    with pytest.raises(ValueError, match="at most 16 bits"):
        jf.save(path, jf.quantize(1.0, jf.Quantizer(CustomFloat(8, 10), None)))


def test_safetensors_library_reads_saved_file(path):
    jf.save(path, {"layer": {"kernel": jf.quantize([0.5, -6, 3], "mxfp4"), "bias": X}})
    tensors = safetensors.numpy.load_file(path)
    assert_bits_equal(tensors.pop("layer/bias"), X)
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {
        "layer/kernel.codes": [0xF1, 0x05],
        "layer/kernel.scales": [127],
    }
    assert read_raw(path)[1]["jfloat_version"] == "1"


def test_version_1_file_loads():
    tree = jf.load(VERSION_1_FILE)
    values = jax.tree.map(lambda x: x.tolist(), jf.dequantize(tree["weights"]))
    assert values == {
        "mxfp4": [[0.5, -6, 3], [16, 48, 0]],
        "mxfp6": [[0.5, -6, 3], [16, 48, 0]],
        "nvfp4": [2688, -448, 0],
        "nf4": [[2, -2], [0, 0]],
        "tiles": [[7, -3, 28], [2, 1, -8]],
        "calibrated": [1.75, -2],
        "codebook": [3, -1, 3],
        "table": [16, -4],
        "scalar": 1.5,
    }
    assert tree["weights"]["tiles"].quantizer == jf.Quantizer(
        "int4", jf.Blocks((2, 2), "fp16"), jf.Stochastic(4, "A", 2, "lfsr")
    )
    assert [x.dtype.name for x in tree["arrays"]] == ["bfloat16", "int4", "float64", "int32"]
    assert [x.tolist() for x in tree["arrays"]] == [[1.5], [-8, 7], 0.1, 3]
    assert tree["key"] == jax.random.key(7)
    assert tree["notes"] == {0: None, ("a", 1): ["text", 2, 0.5, True]}


def test_save_reproduces_tensors_and_json_of_version_1_file(path):
    expected_tensors, expected_metadata = read_raw(VERSION_1_FILE)
    # The file was written before block scalings had `min_amax`, which is their last key.
    expected_metadata["jfloat_tree"] = re.sub(
        r'("reciprocal":\w+,"amax":null)', r'\1,"min_amax":0.0', expected_metadata["jfloat_tree"]
    )
    jf.save(path, jf.load(VERSION_1_FILE))
    assert read_raw(path) == (expected_tensors, expected_metadata)


@pytest.mark.parametrize(
    ("stored_name", "code", "expected"),
    [
        ("ue5m3", 0xF8, INF),
        ("ue5m3b10_nosub", 0xF8, INF),
        ("ue5m3_fn", 0xF8, 65536),
        ("ue8m0", 0, 0),
        ("e4m3_fnuz", 0x7F, 480),
        ("e5m2_fnuz", 0x7F, 114688),
    ],
)
def test_format_name_keeps_its_version_1_meaning(path, stored_name, code, expected):
    jf.save(path, jf.quantize([1.0], "e4m3:unscaled"))
    _, metadata = read_raw(path)
    metadata["jfloat_tree"] = metadata["jfloat_tree"].replace("e4m3", stored_name)
    loaded = jf.load(write_raw(path, {"array.codes": ("U8", [1], bytes([code]))}, metadata))
    assert jf.dequantize(loaded).tolist() == [expected]
    assert save_and_load(path, loaded).quantizer == loaded.quantizer


@pytest.mark.parametrize("name", ["ue5m3", "ue4m3"])
def test_vendor_scale_format_is_saved_in_version_1_with_explicit_specials(path, name):
    packed = jf.quantize(X, f"e2m1:block16,{name}")
    assert_trees_identical(save_and_load(path, packed), packed)
    _, metadata = read_raw(path)
    assert metadata["jfloat_version"] == "1"
    assert f'"scale_format":"{name}_fn"' in metadata["jfloat_tree"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"jfloat_version": "1"', '"jfloat_version": "2"', "version 2, which is newer"),
        ('"jfloat_version": "1"', '"jfloat_version": "x"', "format version is 'x'"),
        ('"row":[40]', '"row":[4000000000000]', "must match rows of 4000000000000"),
        ('"size":16', '"size":8', "block8.* must match rows of 40"),
        ('"axis":-1', '"axis":-3', "must match rows of 40 along axis -3"),
        ('"e4m3"', '"fp16"', "must be uint8, uint16, .*; got uint8, uint8"),
        ('"e2m1"', '"os.system"', "unknown format"),
        ('"dtype":"float32"', '"dtype":"int8"', "must be .*, float32; got .*, int8"),
        ('"quantized":"w"', '"quantized":"v"', "'v.codes' is missing"),
        ('{"array":"b"}', "1", "does not refer to tensor 'b'"),
        ('{"array":"b"}', '[{"array":"b"},{"array":"b"}]', "'b' is missing"),
        ('{"array":"b"}', '{"array":"b","mark":"rbg"}', "is inconsistent"),
        ('{"array":"b"}', "[" * 10**5, "is inconsistent"),
    ],
    ids=lambda text: text[:24],
)
def test_invalid_metadata_raises(path, old, new, message):
    jf.save(path, {"w": jf.quantize(X, "nvfp4"), "b": X})
    tensors, metadata = read_raw(path)
    metadata["jfloat_tree"] = metadata["jfloat_tree"].replace(old, new)
    write_raw(path, tensors, json.loads(json.dumps(metadata).replace(old, new)))
    with pytest.raises(ValueError, match=message):
        jf.load(path)
