"""Run a module's method that may have no matmul, or may return a generator or a closure.

A method without a matmul runs on the module itself, so that a submodule that it returns is not a
traced copy. A generator or a closure runs after the traced call has ended, where no matmul can be
rewritten. It is therefore traced separately, and rejected if it has one.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NoReturn

import jax
from flax import nnx

from jfloat.pytrees import PyTree
from jfloat.transforms.call import Call
from jfloat.transforms.nnx_members import is_module, is_untransformed_layer

type WrapFunction = Callable[[Callable[[Any], Any]], Callable[..., Any]]
"""Given what to do with the method's result during the trace, returns the function to trace."""

# A generator may be infinite. The short trace usually finds a matmul, and spares the long one.
_TRACED_ITEM_COUNTS = (2, 1024)
_CALLABLE_DATA_TYPES = nnx.Pytree, nnx.Variable, type, contextlib.AbstractContextManager
_TRACER_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError


def run_traced(name: str, call: Call) -> Any:
    """Return the result of `call`, unless it holds code whose matmuls would not be quantized."""
    result = reject_deferred_results(name, call.run())
    for leaf in filter(_is_module_method, _flatten_result(result)[0]):
        raise TypeError(
            f"{name} has a matmul, so it runs on a traced copy of the module, and cannot return "
            f"the bound method {leaf.__name__}: return that from a method without a matmul"
        )
    return _reject_untransformed_layers(name, result)


def run_method(
    name: str, call: Call, run_unquantized: Callable[[], Any], wrap: WrapFunction
) -> Any:
    """Return the result of `call`, which is that of `run_unquantized` if it has no matmul."""
    if any(isinstance(argument, Iterator) for argument in call.arguments.values()):
        raise TypeError(
            f"{name} of a transformed module is traced before it runs, which would exhaust its "
            "iterator argument: pass a list"
        )

    def has_matmul(consume: Callable[[list[Any]], object]) -> bool:
        def consume_leaves(result: PyTree) -> None:
            consume(_flatten_result(result)[0])

        return call._replace(function=wrap(consume_leaves)).has_matmul()

    if has_matmul(lambda leaves: None):
        return run_traced(name, call)

    def check_iterator(index: int, iterator: Iterator[Any]) -> Iterator[Any]:
        def advance(count: int, leaves: list[Any]) -> None:
            if leaves[index] is not iterator:  # A stored iterator was not created by this method.
                for item in itertools.islice(leaves[index], count):
                    reject_deferred_results(name, item)

        if any(has_matmul(functools.partial(advance, count)) for count in _TRACED_ITEM_COUNTS):
            _raise_deferred_matmul(name, iterator)
        check_item = functools.partial(_reject_untransformed_layers, name)
        return map(check_item, iterator) if inspect.isgenerator(iterator) else iterator

    def check_closure(index: int, closure: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(closure)
        def call_closure(*args: Any, **kwargs: Any) -> Any:
            if has_matmul(
                lambda leaves: reject_deferred_results(name, leaves[index](*args, **kwargs))
            ):
                _raise_deferred_matmul(name, closure)
            return _reject_untransformed_layers(name, closure(*args, **kwargs))

        return call_closure

    result = _reject_untransformed_layers(name, run_unquantized())
    leaves, structure = _flatten_result(result)
    indices = [index for index, leaf in enumerate(leaves) if _is_deferred(leaf)]
    for index in indices:
        if isinstance(leaf := leaves[index], Awaitable | AsyncIterator):
            _raise_deferred_matmul(name, leaf)
        leaves[index] = (
            check_closure(index, leaf) if callable(leaf) else check_iterator(index, leaf)
        )
    return jax.tree.unflatten(structure, leaves) if indices else result


def run_property(
    name: str, call: Call, run_unquantized: Callable[[], Any], wrap: WrapFunction
) -> Any:
    """`run_method`, for a property. It may also convert variables to Python numbers."""
    try:
        return run_method(name, call, run_unquantized, wrap)
    except _TRACER_ERRORS:
        if call._replace(function=_stop_at_tracer_error(call.function)).has_matmul():
            raise
        result = run_unquantized()
        if not all(isinstance(x, int | float | str) for x in jax.tree.leaves(result)):
            raise
        return result


def run_stored_closure(
    name: str, call: Call, run_unquantized: Callable[[], Any], wrap: WrapFunction
) -> Any:
    """Run a function that `__init__` made from the original module, unless it has a matmul."""
    if call.has_matmul():
        raise TypeError(
            f"{name} refers to the original module, so its matmuls would run unquantized: define "
            "it as a method instead of assigning it to an attribute"
        )
    return _reject_untransformed_layers(name, run_unquantized())


def _stop_at_tracer_error(function: Callable[..., Any]) -> Callable[..., None]:
    def run_until_error(*args: Any) -> None:
        with contextlib.suppress(*_TRACER_ERRORS):
            function(*args)

    return run_until_error


def reject_deferred_results(name: str, result: PyTree) -> PyTree:
    """Return the `result` of a traced call, unless it holds code that would run after the trace."""
    for leaf in filter(_is_deferred, _flatten_result(result)[0]):
        _raise_deferred_matmul(name, leaf)
    return result


def _reject_untransformed_layers(name: str, result: PyTree) -> PyTree:
    """Return `result`, unless it holds a layer, or a layer's method, that has no rules."""
    leaves = [x.__self__ if _is_module_method(x) else x for x in _flatten_result(result)[0]]
    for _, node in nnx.iter_graph([*filter(is_module, leaves)], graph=True):
        if is_untransformed_layer(node):
            raise TypeError(
                f"{name} returns a {type(node).__name__} that is not a submodule of the "
                "transformed module, so its matmuls would run unquantized: call this method on "
                "the original module and transform the result"
            )
    return result


def _is_module_method(x: object) -> bool:
    return inspect.ismethod(x) and is_module(x.__self__)


def _flatten_result(result: PyTree) -> tuple[list[Any], Any]:
    return jax.tree.flatten(result, lambda x: isinstance(x, nnx.Pytree) or _is_deferred(x))


def _is_deferred(x: object) -> bool:
    """Return whether `x` is an iterator, a coroutine, or a callable that may hold weights."""
    if isinstance(x, _CALLABLE_DATA_TYPES) or _is_module_method(x):
        return False
    if not callable(x):
        return isinstance(x, Iterator | AsyncIterator | Awaitable)
    qualified_name = getattr(x, "__qualname__", getattr(x, "__name__", None))
    is_global_function = qualified_name is not None and "<locals>" not in qualified_name
    return not is_global_function or inspect.ismethod(x) or isinstance(x, functools.partial)


def _raise_deferred_matmul(name: str, deferred: object) -> NoReturn:
    raise TypeError(
        f"{name} returns a {type(deferred).__name__}, whose matmuls would run unquantized after "
        "the call has ended: return arrays from a method, or transform a function that takes the "
        "original module and uses this result"
    )
