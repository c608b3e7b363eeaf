"""`transform` for Linen modules."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
from flax import linen

from jfloat.pytrees import PyTree
from jfloat.transforms.call import Call, Transformed
from jfloat.transforms.methods import reject_deferred_results
from jfloat.transforms.rules import Rules
from jfloat.transforms.state import pop_call_state


@dataclass(frozen=True)
class _TransformedApply(Transformed):
    module: linen.Module
    rules: Rules

    def prepare_call(self, /, variables: Mapping[str, PyTree], *args: Any, **kwargs: Any) -> Call:
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise ValueError(
                "apply: variables must have a 'params' collection: pass {'params': ...}"
            )

        state = pop_call_state(kwargs, self.rules)

        # Only "params" holds weights. A cache or a recurrent state is data.
        def apply(params: PyTree) -> Any:
            result = self.module.apply({**variables, "params": params}, *args, **kwargs)
            return reject_deferred_results("apply", result)

        method, rngs = kwargs.get("method") or "__call__", kwargs.get("rngs")
        is_whole_model = getattr(method, "__name__", method) == "__call__"
        key = rngs.get("rounding") if isinstance(rngs, Mapping) else None
        return Call(
            apply, {0: variables["params"]}, [0], self.rules, state, lambda: key, is_whole_model
        )


@dataclass(frozen=True)
class TransformedLinen:
    """A Linen module whose `apply` is quantized, and takes `rngs={"rounding": key}`.

    `init` is the original's, so every recipe starts from the same variables.
    """

    original: linen.Module
    rules: Rules

    @functools.cached_property
    def apply(self) -> Transformed:
        """The original's `apply`, with quantized matmuls."""
        return _TransformedApply(self.original, self.rules)

    def init(self, *args: Any, **kwargs: Any) -> Any:
        """Initialize the original module."""
        return self.original.init(*args, **kwargs)

    def tabulate(self, *args: Any, **kwargs: Any) -> str:
        """Summarize the original module, which has the same shapes and variables."""
        return self.original.tabulate(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # The rest of Module's interface, such as bind and clone, would run unquantized.
        if name.startswith("_") or name == "original" or hasattr(linen.Module, name):
            raise AttributeError(
                f"a transformed Linen module has only init and apply; got {name!r}"
            )
        return getattr(_replace_apply(self.original, self.apply), name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a transformed Linen module runs through apply. To quantize a part of a model, "
            "transform the whole with rules, such as {'encoder/*': 'fp8', '*': None}"
        )


def _replace_apply(module: linen.Module, apply: Callable[..., Any]) -> linen.Module:
    """Copy `module`, so that no method or field of it can reach an unquantized `apply`."""

    def is_module(x: object) -> bool:
        return isinstance(x, linen.Module)

    def guard_submodule(x: Any) -> Any:
        return _replace_apply(x, _reject_unquantized_call) if is_module(x) else x

    result = copy.copy(module)
    for field in dataclasses.fields(module):
        value = vars(module).get(field.name)
        if field.name != "parent" and any(map(is_module, jax.tree.leaves(value, is_module))):
            vars(result)[field.name] = jax.tree.map(guard_submodule, value, is_leaf=is_module)
    vars(result).update(apply=apply, bind=_reject_unquantized_call)
    # `init` calls `apply`, and is never quantized.
    vars(result).update(init=module.init, lazy_init=module.lazy_init)
    return result


def _reject_unquantized_call(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "bind, or a submodule's apply, would run a transformed Linen module unquantized: call the "
        "whole module's apply, as in apply(variables, x, method=lambda m, x: m.encoder(x))"
    )
