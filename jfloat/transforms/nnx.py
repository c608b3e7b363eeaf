"""`transform` for NNX modules.

The result is a copy of the module's graph that shares its variables. Each module in it is an
instance of a generated subclass, whose methods are quantized. The subclass also holds the rules and
the module's path, because every way of copying, splitting or flattening a module keeps its class.
"""

import contextlib
import copyreg
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any, ClassVar, NamedTuple, SupportsIndex

import jax
from flax import nnx

from jfloat.pytrees import PyTree
from jfloat.transforms.call import Call, Transformed
from jfloat.transforms.methods import (
    run_method,
    run_property,
    run_stored_closure,
    run_traced,
)
from jfloat.transforms.nnx_keys import draw_key
from jfloat.transforms.nnx_members import (
    TransformedModuleBase,
    captures_nnx_object,
    find_members,
    is_module,
)
from jfloat.transforms.rules import Rules
from jfloat.transforms.state import pop_call_state
from jfloat.transforms.tracing import index_arguments

type Path = tuple[str, ...]
type _Modules = list[tuple[Path, nnx.Module]]

_IS_TRACED = "_is_traced_by_jfloat"


class _Model(NamedTuple):
    """What all the modules of one transformed model have in common."""

    rules: Rules
    matrix_paths: frozenset[str]


class _Spec(NamedTuple):
    """Everything that determines a generated subclass."""

    base: type
    is_pytree: bool
    model: _Model
    path: Path


def transform_nnx_module(module: nnx.Module, rules: Rules, rngs: nnx.Rngs | None) -> nnx.Module:
    """Return a copy of `module` that shares its variables, and whose methods are quantized."""
    if isinstance(module, _TransformedModule):
        raise ValueError("the module is already transformed: transform the original")
    if not isinstance(rngs, nnx.Rngs | None):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(rounding=0); got {rngs!r}")
    if rngs is not None and "rounding" not in rngs and "default" not in rngs:
        raise ValueError(
            "rngs must have a 'rounding' or a 'default' stream: pass nnx.Rngs(rounding=0)"
        )
    matrix_paths = frozenset(
        "/".join(str(key) for key in path if key != "params")
        for path, node in nnx.iter_graph(module, graph=True)
        if isinstance(node, nnx.Param) and getattr(node.get_raw_value(), "ndim", 0) > 1
    )
    result, model = _copy_untransformed(module), _Model(rules, matrix_paths)
    _assign_subclasses(_list_modules(result, model), model, ())
    if rngs is not None:
        result.rounding_stream = rngs["rounding"].fork()
    return result


def _assign_subclasses(modules: _Modules, model: _Model, prefix: Path) -> None:
    """Give each module the subclass for its path in `model`, which starts with `prefix`."""
    for path, module in modules:
        if isinstance(module, _TransformedModule):
            base = module._spec.base
        else:
            base = type(module)
            for name, member in find_members(base).items():
                if isinstance(member, functools.cached_property):
                    vars(module).pop(name, None)  # It was computed without quantization.
        is_pytree = not jax.tree_util.all_leaves([module])
        _set_class(module, _create_subclass(_Spec(base, is_pytree, model, (*prefix, *path))))


def _list_modules(root: PyTree, model: _Model) -> _Modules:
    """Return the modules from `root` down, except those of another transformed model."""
    modules = [
        (tuple(map(str, path)), x) for path, x in nnx.iter_graph(root, graph=True) if is_module(x)
    ]
    nested_paths = [
        path
        for path, m in modules
        if path
        and isinstance(m, _TransformedModule)
        and not (m._spec.path and m._spec.model == model)
    ]
    return [
        (path, module)
        for path, module in modules
        if not any(path[: len(nested)] == nested for nested in nested_paths)
    ]


def _copy_untransformed(graph: PyTree) -> PyTree:
    """Return `graph`, or a copy with the same variables if any module is not transformed."""
    if not any(_has_untransformed_module(x) for _, x in nnx.iter_graph(graph, graph=True)):
        return graph
    return nnx.clone(graph, variables=False, graph=True)


def _set_class(module: object, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)


class _TransformedModule(TransformedModuleBase):
    """The first base of each generated subclass. It transforms submodules that are added later."""

    __slots__ = ()
    _spec: ClassVar[_Spec]
    _methods: ClassVar[dict[str, object]]

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        attributes = vars(self)
        model, path = self._spec.model, self._spec.path
        if _IS_TRACED not in attributes and _list_modules({name: attributes.get(name)}, model):
            attributes[name] = _copy_untransformed(attributes[name])
            _assign_subclasses(_list_modules({name: attributes[name]}, model), model, path)
            # A module that has moved, as after `List.insert`, has another name.
            moved = [x for x in _list_modules(self, model) if isinstance(x[1], _TransformedModule)]
            _assign_subclasses(moved, model, path)

    def __getattribute__(self, name: str) -> Any:
        value, attributes = super().__getattribute__(name), super().__getattribute__("__dict__")
        if name not in attributes or _IS_TRACED in attributes:
            return value
        # `nnx.recursive_map`, a traced method and a plain list add modules without `__setattr__`.
        if _has_untransformed_module(value):
            setattr(self, name, value)
            return attributes[name]
        return _wrap_stored_closures(self, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _create_instance, (self._spec,), self.__getstate__()


def _wrap_stored_closures(module: _TransformedModule, name: str, value: Any) -> Any:
    """Check the calls of each function in the attribute `value` that refers to the original."""
    if isinstance(value, list | tuple | dict):
        items = dict(value.items() if isinstance(value, dict) else enumerate(value))
        wrapped = {key: _wrap_stored_closures(module, name, x) for key, x in items.items()}
        if all(wrapped[key] is x for key, x in items.items()):
            return value
        # The copy is immutable, because a change to it would not reach the attribute.
        if isinstance(value, dict):
            return frozendict(wrapped)
        return getattr(value, "_make", tuple)(wrapped.values())
    if not captures_nnx_object(value):
        return value
    function = _create_function(module._spec, name, staticmethod(value), run_stored_closure)
    return MethodType(function, module)


def _has_untransformed_module(x: object) -> bool:
    if isinstance(x, list | tuple | dict):
        return any(map(_has_untransformed_module, x.values() if isinstance(x, dict) else x))
    return is_module(x) and not isinstance(x, _TransformedModule)


def _create_instance(spec: _Spec) -> object:
    return object.__new__(_create_subclass(spec))


@functools.cache
def _create_subclass(spec: _Spec) -> type:
    base = spec.base
    members = {name: _wrap_member(spec, name, m) for name, m in find_members(base).items()}
    namespace = {**members, "_spec": spec, "_methods": members, "__module__": __name__}
    name, bases = f"Transformed{base.__name__}", (_TransformedModule, base)
    return _create_metaclass(type(base))(name, bases, namespace, pytree=spec.is_pytree)


@functools.cache
def _create_metaclass(base: type) -> type:
    """Return a metaclass whose classes can be pickled, as they are in a `GraphDef`."""
    metaclass: Any = type(base.__name__, (base,), {})
    copyreg.pickle(metaclass, lambda cls: (_create_subclass, (cls._spec,)))
    return metaclass


def _wrap_member(spec: _Spec, name: str, member: Any) -> object:
    if isinstance(member, property):
        return member.getter(_create_function(spec, name, member.fget, run_property))
    if isinstance(member, functools.cached_property):
        return functools.cached_property(_create_function(spec, name, member.func, run_property))
    return _create_function(spec, name, member, run_method)


def _create_function(spec: _Spec, name: str, original: Any, run: Callable[..., Any]) -> Any:
    """Return a quantized method. `nnx.tabulate` requires it to be a plain function."""
    method, qualified_name = (
        _TransformedMethod(spec, name, original),
        f"{spec.base.__name__}.{name}",
    )

    @functools.wraps(original, updated=())
    def call_method(module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _IS_TRACED in vars(module):
            return method.call_original(module, *args, **kwargs)
        call = method.prepare_call(module, *args, **kwargs)
        if call.is_whole_model:
            return run_traced(qualified_name, call)
        pop_call_state(kwargs, call.rules)
        run_unquantized = functools.partial(method.call_original, module, *args, **kwargs)
        return run(qualified_name, call, run_unquantized, method.wrap_function)

    call_method.__name__, call_method.__wrapped__ = name, method
    return call_method


@dataclass(frozen=True, eq=False)
class _TransformedMethod(Transformed):
    spec: _Spec
    name: str
    __wrapped__: Any
    """The original's descriptor. `inspect.signature` follows this name."""

    def call_original(self, module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.__get__(module, self.spec.base)(*args, **kwargs)

    def wrap_function(self, consume: Callable[[Any], Any]) -> Callable[..., Any]:
        """Return the function to trace. It passes the original's result to `consume`."""

        def call_traced(tree: PyTree, /, *args: Any, **kwargs: Any) -> Any:
            module = functools.reduce(dict.__getitem__, self.spec.path, tree)
            with _suspend_quantization(module, self.spec.model):
                return consume(self.call_original(module, *args, **kwargs))

        return call_traced

    def prepare_call(self, /, module: nnx.Module, *args: Any, **kwargs: Any) -> Call:
        (rules, matrix_paths), path = self.spec.model, self.spec.path
        state = pop_call_state(kwargs, rules)
        # Nested at its path, a submodule's weights have the names that they have in the model.
        tree: PyTree = module
        for key in reversed(path):
            tree = {key: tree}
        return Call(
            self.wrap_function(lambda result: result),
            index_arguments((tree, *args), kwargs),
            [0],
            rules,
            state,
            functools.partial(draw_key, module, (args, kwargs)),
            is_whole_model=self.name == "__call__" and not path,
            other_matrix_paths=matrix_paths,
        )


@contextlib.contextmanager
def _suspend_quantization(traced: nnx.Module, model: _Model) -> Iterator[None]:
    """Give a traced copy's modules their original classes, so no matmul is rewritten twice."""
    modules = [m for _, m in _list_modules(traced, model) if isinstance(m, _TransformedModule)]
    classes = [type(module) for module in modules]
    for module, cls in zip(modules, classes, strict=True):
        if all(vars(cls)[name] is method for name, method in cls._methods.items()):
            _set_class(module, cls._spec.base)
        else:  # `nnx.tabulate` has wrapped the methods of this class, and must see their calls.
            vars(module)[_IS_TRACED] = True
    try:
        yield
    finally:
        for module, cls in zip(modules, classes, strict=True):
            vars(module).pop(_IS_TRACED, None)
            _set_class(module, cls)
