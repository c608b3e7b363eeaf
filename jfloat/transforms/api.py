"""`transform`, and the functions that inspect its result.

`transform` only wraps its argument. Each wrapper turns a call into a `Call`, and `Call.run` in
`call.py` does the work.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from types import MethodType
from typing import Any, overload

import jax
from flax import linen, nnx

from jfloat.rounding import as_seed
from jfloat.transforms.audit_table import Audit
from jfloat.transforms.call import Call, Transformed
from jfloat.transforms.delayed_scaling import ScalingState, create_scaling_state
from jfloat.transforms.linen import TransformedLinen
from jfloat.transforms.nnx import transform_nnx_module
from jfloat.transforms.rules import Decision, Rules, RulesLike
from jfloat.transforms.state import (
    MONITOR_KEYWORD,
    SCALING_KEYWORD,
    pop_call_state,
)
from jfloat.transforms.traced_call import TracedCall
from jfloat.transforms.tracing import ArgumentId, index_arguments
from jfloat.validation import check_integer

_KEY_KEYWORD = "rounding_key"


@overload
def transform(function_or_model: linen.Module, recipe_or_rules: RulesLike) -> TransformedLinen: ...
@overload
def transform[M: nnx.Module](
    function_or_model: M, recipe_or_rules: RulesLike, *, rngs: nnx.Rngs | None = None
) -> M: ...
@overload
def transform(
    function_or_model: Callable[..., Any],
    recipe_or_rules: RulesLike,
    *,
    param_argnums: int | Sequence[int] = 0,
) -> Callable[..., Any]: ...
def transform(
    function_or_model: object,
    recipe_or_rules: RulesLike,
    *,
    param_argnums: int | Sequence[int] = 0,
    rngs: nnx.Rngs | None = None,
) -> object:
    """Quantize the matmuls of a function or a model, without editing it.

    Args:
        function_or_model: a function, or a Linen, NNX or Equinox module.
        recipe_or_rules: a recipe for every matmul that has a weight. Or a dict from globs over the
            matmuls' names to recipes or `None`, in which the first match applies.
        param_argnums: the indices of a function's arguments that hold parameters.
        rngs: for an NNX module, the source of its rounding keys.

    Returns:
        The same kind of object. A function or an Equinox module gains the argument `rounding_key`.
        A Linen module's `apply` takes `rngs={"rounding": key}`. An NNX module shares the
        original's variables.

    Example:
        >>> layer = jf.transform(lambda params, x: x @ params["w"], "mxfp4")
        >>> layer({"w": jnp.array([[4.0], [0.7]])}, jnp.array([[1.0, 2.6]]))
        Array([[5.5]], dtype=float32)
    """
    target, rules = function_or_model, Rules.parse(recipe_or_rules)
    is_transformed_method = isinstance(target, MethodType) and isinstance(
        _unwrap_function(target), Transformed
    )
    if is_transformed_method or isinstance(target, Transformed | TransformedLinen):
        raise ValueError(
            "function_or_model is already transformed: transform the original, with all its rules"
        )
    if isinstance(target, linen.Module | nnx.Module) and param_argnums != 0:
        raise ValueError("param_argnums is for functions; got a module, which holds its parameters")
    if isinstance(target, nnx.Module):
        return transform_nnx_module(target, rules, rngs)
    if rngs is not None:
        raise ValueError(
            "rngs is for NNX modules: a function takes rounding_key=key when it is called, and a "
            "Linen module's apply takes rngs={'rounding': key}"
        )
    if isinstance(target, linen.Module):
        return TransformedLinen(target, rules)
    if isinstance(target, type) or not callable(target):
        raise TypeError(
            f"function_or_model must be a function or an instance of a module; got {target!r}"
        )
    if param_argnums == 0 and _holds_parameters(target):
        return TransformedPytree(target, rules)
    argnums = param_argnums if isinstance(param_argnums, Sequence) else [param_argnums]
    argnums = [check_integer("param_argnums", index, -255, 255) for index in argnums]
    return TransformedFunction(target, rules, argnums)


class TransformedFunction(Transformed):
    """A function with quantized matmuls. It also takes `rounding_key`."""

    def __init__(self, function: Callable[..., Any], rules: Rules, argnums: Sequence[int]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._rules, self._param_argnums = function, rules, argnums
        signature = inspect.signature(function)
        keywords = [_KEY_KEYWORD, *[SCALING_KEYWORD] * rules.is_delayed, MONITOR_KEYWORD]
        if conflicts := [name for name in keywords if name in signature.parameters]:
            raise ValueError(
                f"the function already takes {conflicts[0]}: transform the original, or rename "
                "that argument"
            )
        parameters = list(signature.parameters.values())
        self._positional_names = [
            p.name for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD
        ]
        # nnx.grad passes every argument by position, and rejects a signature where it cannot.
        has_varargs = any(p.kind == Parameter.VAR_POSITIONAL for p in parameters)
        self._added_names = [] if has_varargs else keywords
        index = len(self._positional_names)
        parameters[index:index] = [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None)
            for name in self._added_names
        ]
        self.__signature__ = signature.replace(parameters=parameters)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def prepare_call(self, /, *args: Any, **kwargs: Any) -> Call:
        count = len(self._positional_names)
        added = dict(zip(self._added_names, args[count:], strict=False))
        if len(added) == len(args[count:]) and not added.keys() & kwargs.keys():
            args, kwargs = args[:count], kwargs | added
        key, state = kwargs.pop(_KEY_KEYWORD, None), pop_call_state(kwargs, self._rules)
        parameter_ids = [self._find_argument(i, len(args), kwargs) for i in self._param_argnums]
        arguments = index_arguments(args, kwargs)
        return Call(self._function, arguments, parameter_ids, self._rules, state, lambda: key)

    def _find_argument(
        self, index: int, positional_count: int, kwargs: dict[str, Any]
    ) -> ArgumentId:
        if -positional_count <= index < positional_count:
            return index % positional_count
        if 0 <= index < len(self._positional_names) and self._positional_names[index] in kwargs:
            return self._positional_names[index]
        raise ValueError(
            f"param_argnums says that argument {index} holds parameters; got {positional_count} "
            "positional arguments: pass the parameters, or correct param_argnums"
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TransformedPytree(Transformed):
    """A callable pytree, such as an Equinox module, that also takes `rounding_key`."""

    original: Callable[..., Any]
    rules: Rules = jax.tree.static()

    def prepare_call(self, /, *args: Any, **kwargs: Any) -> Call:
        key, state = kwargs.pop(_KEY_KEYWORD, None), pop_call_state(kwargs, self.rules)
        arguments = index_arguments((self.original, *args), kwargs)
        return Call(operator.call, arguments, [0], self.rules, state, lambda: key)


def _holds_parameters(target: Callable[..., Any]) -> bool:
    """Return whether `target` is a model, as opposed to a function that takes its parameters."""
    has_arrays = any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(target))
    return has_arrays and not isinstance(target, jax.tree_util.Partial)


def audit(transformed: object, /, *args: Any, **kwargs: Any) -> Audit:
    """List the matmuls of a call, by tracing it without running it.

    Args:
        transformed: a result of `transform`.
        *args, **kwargs: the arguments of the call. For a Linen module, those of `apply`.

    Returns:
        A tuple with a row for each matmul: its `name`, its `recipe` or `None`, the `reason`, its
        `flops`, and its `share` of all the FLOPs. It prints as a table.

    Example:
        >>> layer = jf.transform(lambda params, x: x @ params["w"], "fp8")
        >>> jf.audit(layer, {"w": jnp.ones((4, 4))}, jnp.ones((2, 4)))
        matmul  recipe  why        FLOPs
        w       fp8     rule '*'  100.0%
        1 of 1 matmuls have a recipe: 100.0% of the FLOPs
    """
    return Audit.from_decisions(find_decisions(transformed, *args, **kwargs))


def scaling_state(transformed: object, /, *args: Any, **kwargs: Any) -> ScalingState:
    """Create the state of a call's delayed scales. Pass it to each call as `scaling_state=`.

    Args:
        transformed, *args, **kwargs: as in `audit`.

    Returns:
        A dict by matmul name and then by tensor. Each entry is a `jax.Ref` that holds the current
        amax and then the history, and that each backward pass updates in place.

    Example:
        >>> loss = jf.transform(lambda params, x: (x @ params["w"]).sum(), "fp8_delayed")
        >>> params, x = {"w": jnp.ones((4, 4))}, jnp.full((2, 4), 3.0)
        >>> state = jf.scaling_state(loss, params, x)
        >>> gradients = jax.grad(loss)(params, x, scaling_state=state)
        >>> state["w"]["activation"][:3].tolist()
        [3.0, 3.0, 0.0]
    """
    decisions = find_decisions(transformed, *args, **kwargs)
    return create_scaling_state(decisions, (transformed, args, kwargs))


def find_decisions(transformed: object, /, *args: Any, **kwargs: Any) -> list[Decision]:
    """Return the recipe that the rules give each matmul of a call."""
    return _prepare_call(transformed, args, kwargs).trace_and_decide()[1]


def trace_call(transformed: object, /, *args: Any, **kwargs: Any) -> TracedCall:
    """Trace a call, so that it can be run with other recipes or with statistics."""
    call = _prepare_call(transformed, args, kwargs)
    return TracedCall(call, *call.trace_and_decide(), as_seed(call.draw_key()))


def _prepare_call(transformed: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    target: Any = transformed
    if isinstance(transformed, TransformedLinen):
        target = transformed.apply
    elif isinstance(transformed, nnx.Module):
        target = getattr(transformed, "__call__", None)  # noqa: B004
    if isinstance(target, MethodType):
        args = (target.__self__, *args)
    target = _unwrap_function(target)
    if not isinstance(target, Transformed):
        actual = f"{type(transformed).__name__} {getattr(transformed, '__name__', '')}".strip()
        raise TypeError(
            f"`transformed` or `loss` must be a result of jfloat.transform; got {actual}"
        )
    return target.prepare_call(*args, **kwargs)


def _unwrap_function(function: Any) -> object:
    """Return the `Transformed` inside a bound method or a decorated function, if there is one."""
    function = function.__func__ if isinstance(function, MethodType) else function
    return inspect.unwrap(function, stop=lambda f: isinstance(f, Transformed))
