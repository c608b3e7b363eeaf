"""Running kernels on sharded arrays."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jfloat.jaxpr_utils import create_ref
from jfloat.pytrees import PyTree
from jfloat.tiling import Shape


def get_sharding(x: object) -> NamedSharding | None:
    """Return the sharding in the type of `x`, or `None` if `x` is not a JAX array."""
    return jax.typeof(x).sharding if isinstance(x, Array) else None


def is_partitioned(x: Array) -> bool:
    """Return whether `x` or `jax.set_mesh` has a mesh of several devices, outside `shard_map`."""
    meshes = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    return any(m.shape[axis] > 1 for m in meshes for axis in (*m.auto_axes, *m.explicit_axes))


def run_with_sharding[*Args, Result](
    sharding: NamedSharding | None, kernel: Callable[[*Args], Result], *args: *Args
) -> Result:
    """Call `kernel` with any explicit mesh axes switched to automatic, so that it can reshape.

    Each output gets as much of `sharding` as its shape allows.
    """
    if sharding is None or not sharding.mesh.explicit_axes:
        return kernel(*args)
    axes = sharding.mesh.explicit_axes
    replicated = jax.sharding.auto_axes(kernel, axes=axes, out_sharding=fit_sharding(sharding, ()))
    outputs = jax.eval_shape(replicated, *args)
    out_sharding = jax.tree.map(lambda output: fit_sharding(sharding, output.shape), outputs)
    return jax.sharding.auto_axes(kernel, axes=axes, out_sharding=out_sharding)(*args)


def fit_sharding(sharding: NamedSharding, shape: Shape) -> NamedSharding:
    """Remove from `sharding` the axes that `shape` lacks or that its mesh does not divide."""

    def is_divisible(names: str | tuple[str, ...] | None, length: int) -> bool:
        names = (names,) if isinstance(names, str) else names or ()
        return length % math.prod(sharding.mesh.shape[name] for name in names) == 0

    pairs = zip(sharding.spec, shape, strict=False)
    spec = (names if is_divisible(names, length) else None for names, length in pairs)
    return sharding.update(spec=PartitionSpec(*spec))


def unify_varying_axes(*arrays: Array) -> list[Array]:
    """Inside `shard_map`, cast `arrays` to vary over the union of their mesh axes.

    JAX then sums the gradient of a replicated array, which a custom derivative would not do.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    pairs = zip(arrays, missing, strict=True)
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in pairs]


def create_zeros_ref(shape: Shape, arguments: PyTree) -> jax.Ref:
    """Create a ref of zeros. It cannot move, so it is replicated over any mesh of `arguments`."""
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(arguments))
    replicated = next(
        (fit_sharding(s, ()) for s in shardings if isinstance(s, jax.NamedSharding)), None
    )
    return create_ref(jnp.zeros(shape, jnp.float32, device=replicated))
