"""Computations whose bits must equal those of the release that `digests.json` records.

They use public names only, so any release can run them:

    PYTHONPATH=RELEASE_CHECKOUT python tests/release/cases.py > tests/release/digests.json
"""

import functools
import hashlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jfloat as jf

PRESET_QUANTIZERS = [
    "mxfp8",
    "mxfp8_e5m2",
    "mxfp6",
    "mxfp6_e3m2",
    "mxfp4",
    "mxint8",
    "nvfp4",
    "nf4",
]
OTHER_QUANTIZERS = [
    *("e4m3", "af8", "e2m1:unscaled", "int8:channel", "e4m3:block16x16", "e2m1:mx32,even:up"),
    *("e5m2:tensor:stochastic", "e2m1:block16,e4m3,tensor,reciprocal:stochastic"),
]
RECIPES = [
    *("tf32", "bf16", "fp16", "fp8", "fp8_delayed", "fp8_blockwise", "mxfp8", "mxfp4", "nvfp4"),
    *("af8", "af16", "int8:channel"),
]
OPERANDS = ["activation", "weight", "dgrad_gradient", "dgrad_weight"]
OPERANDS += ["wgrad_activation", "wgrad_gradient"]


def generate_values(seed, shape, significant_bits=24, binade_count=12):
    """Random float32 values, built from integers so that they are the same on every host."""
    state = np.random.RandomState(seed)
    significands = state.randint(1 - 2**significant_bits, 2**significant_bits, shape)
    exponents = -significant_bits - state.randint(0, binade_count, shape)
    return np.ldexp(significands, exponents).astype(np.float32)


def run_quantizer(name, axis):
    """Normal, subnormal, near-overflow and non-finite inputs, in a shape that needs padding."""
    x = generate_values(0, (40, 72))
    x[:16, :32] = 0
    finite = [x, generate_values(1, x.shape, 4), np.ldexp(x, -125), np.ldexp(x, 128)]
    nonfinite = x.copy()
    nonfinite[20, [3, 50]] = np.nan, -np.inf

    @jax.jit
    def quantize(x, key):
        packed = jf.quantize(x, name, axis=axis, key=key)
        return jf.fake_quantize(x, name, axis=axis, key=key), jf.dequantize(packed), packed

    key = jax.random.key(1)
    # The codes of a block whose scale is NaN are unspecified.
    return [quantize(each, key) for each in finite], quantize(nonfinite, key)[:2]


def run_operands(name):
    """Each operand, multiplied by an unquantized identity matrix so that the sums are exact."""
    recipe, size = jf.as_recipe(name), 144
    identity = np.eye(size, dtype=np.float32)

    def extract_operand(operand, values, key):
        quantizers = dict.fromkeys(OPERANDS) | {operand: getattr(recipe, operand)}
        isolated = jf.Recipe(**quantizers, hadamard=recipe.hadamard)
        matmul, _, tensor = operand.rpartition("_")
        x, w, dy = (
            values if tensor == t else identity for t in ("activation", "weight", "gradient")
        )
        layer = jf.transform(lambda w, x: x @ w, isolated)
        state = {"scaling_state": jf.scaling_state(layer, w, x)} if "delayed" in name else {}
        y, vjp = jax.vjp(functools.partial(layer, rounding_key=key, **state), w, x)
        return vjp(dy)[matmul == "dgrad"] if matmul else y

    # The Hadamard transform's sums are exact only for values with few bits.
    values = generate_values(2, (size, size), *((8, 4) if recipe.hadamard else ()))
    extract = jax.jit(lambda *args: [extract_operand(operand, *args) for operand in OPERANDS])
    return [result + 0.0 for result in jax.device_get(extract(values, jax.random.key(2)))]


def run_optimizer(name):
    """Packed momentum and rounded parameters. The decay is a power of two, so no sum is fused."""
    key = jax.random.key(3)
    optimizer = optax.chain(
        jf.optim.quantize_state(optax.trace(0.5), name, key=key),
        jf.optim.round_params(name, key=key),
    )
    params = {"kernel": jnp.asarray(generate_values(3, (40, 72)))}
    state, update, results = optimizer.init(params), jax.jit(optimizer.update), []
    for seed in (4, 5):
        updates, state = update({"kernel": generate_values(seed, (40, 72))}, state, params)
        results.append((updates, state))
    return results


CASES = {
    **{
        f"quantizer {name} axis {axis}": functools.partial(run_quantizer, name, axis)
        for name in PRESET_QUANTIZERS + OTHER_QUANTIZERS
        for axis in ((0, 1) if name in PRESET_QUANTIZERS else (1,))
    },
    **{f"operands {name}": functools.partial(run_operands, name) for name in RECIPES},
    **{
        f"optimizer {name}": functools.partial(run_optimizer, name)
        for name in ("mxfp8", "af8:mx32")
    },
}


def compute_digest(tree):
    """The SHA-256 of each leaf's dtype, shape and bits. All NaNs count as equal."""
    digest = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(tree)):
        if leaf.dtype == np.float32:
            leaf = np.where(np.isnan(leaf), np.float32("nan"), leaf)
        digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
    return digest.hexdigest()[:32]


if __name__ == "__main__":
    print(json.dumps({name: compute_digest(run()) for name, run in CASES.items()}, indent=2))
