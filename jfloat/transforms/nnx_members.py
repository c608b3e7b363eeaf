"""Find the parts of an NNX model through which a caller can reach a matmul."""

import functools
import gc
import inspect
from collections import deque
from types import FrameType, FunctionType, ModuleType
from typing import Any

import jax
from flax import nnx

_OTHER_NNX_TYPES = nnx.Rngs, nnx.RngStream, nnx.Optimizer, nnx.Metric
# A callable object may refer to much of the heap, through a logger for example.
_MAX_SEARCHED_OBJECTS = 1024
# Python and Flax call these to manage an object. `nnx.Module` defines the other such methods.
_PROTOCOL_METHODS = (
    *("__bool__", "__contains__", "__copy__", "__del__", "__getattr__", "__len__"),
    *("__post_init__", "set_view"),
)


class TransformedModuleBase:
    """Marks a module whose methods are quantized."""

    __slots__ = ()


def is_module(x: object) -> bool:
    """Return whether `x` may be a layer, which does not have to subclass `nnx.Module`."""
    return isinstance(x, nnx.Pytree) and not isinstance(x, _OTHER_NNX_TYPES)


@functools.cache
def find_members(cls: type) -> dict[str, Any]:
    """Return the methods and properties of `cls` that may contain a matmul."""
    flax_classes = nnx.Module, nnx.List, nnx.Dict
    protocol = {*_PROTOCOL_METHODS, *(name for name in dir(nnx.Module) if name.startswith("_"))}
    return {
        name: member
        for name in dir(cls)
        if name not in protocol and _runs_on_instance(member := inspect.getattr_static(cls, name))
        if not any(member is inspect.getattr_static(base, name, None) for base in flax_classes)
    }


def _runs_on_instance(member: object) -> bool:
    """Return whether a class member is a property, or binds as plain and jitted functions do."""
    if isinstance(member, property | functools.cached_property):
        return True
    is_static = isinstance(member, staticmethod | classmethod | type)
    binds = callable(member) or isinstance(
        member, functools.partialmethod | functools.singledispatchmethod
    )
    return binds and hasattr(member, "__get__") and not is_static


def captures_nnx_object(x: object) -> bool:
    """Return whether `x` is a function or a callable object that holds a module or a variable."""
    return callable(x) and not isinstance(x, nnx.Pytree | nnx.Variable) and _reaches_nnx_object(x)


def _reaches_nnx_object(root: object) -> bool:
    pending, visited = deque([root]), dict[int, object]()
    while pending and len(visited) < _MAX_SEARCHED_OBJECTS:
        x = pending.popleft()
        if is_module(x) or isinstance(x, nnx.Variable):
            return True
        if id(x) not in visited:
            visited[id(x)] = x
            pending.extend(filter(gc.is_tracked, _list_captured_objects(x)))
    return False


def _list_captured_objects(x: object) -> list[object]:
    """Return the objects that `x` refers to, except through global variables."""
    if isinstance(x, FunctionType):  # `get_referents` skips empty cells.
        return [*gc.get_referents(*x.__closure__ or ()), x.__defaults__, x.__kwdefaults__]
    if isinstance(x, jax.stages.Wrapped):  # Its caches hold the arguments of earlier calls.
        return [getattr(x, "__wrapped__", None)]
    return [] if isinstance(x, type | ModuleType | FrameType | nnx.Pytree) else gc.get_referents(x)


def is_untransformed_layer(x: object) -> bool:
    """Return whether `x` is a module with parameters, whose own methods are not quantized."""
    is_container = type(x) in (nnx.List, nnx.Dict, nnx.Sequential)
    if not is_module(x) or is_container or isinstance(x, TransformedModuleBase):
        return False
    return any(isinstance(node, nnx.Param) for _, node in nnx.iter_graph(x, graph=True))
