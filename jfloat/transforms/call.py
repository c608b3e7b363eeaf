"""One call of a transformed function: trace it, give each matmul a recipe, and run it again."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax
from jax.extend import core

from jfloat import jaxpr_utils
from jfloat.interpreter import Address, Value, bind_equation
from jfloat.matmuls import (
    ConvParams,
    LazyWeight,
    MatmulAuxInputs,
    MatmulConfig,
    Recipe,
    attach_report,
    create_cond_marker,
    jfloat_conv_general_dilated,
    jfloat_dot_general,
    jfloat_ragged_dot,
    reject_batched_cond,
    reject_shared_gradients,
    reject_weight_copies,
)
from jfloat.pytrees import is_float_array
from jfloat.rounding import Seed, as_seed
from jfloat.transforms.analysis import Kind, MatmulSite, Provenance, find_matmul_sites
from jfloat.transforms.custom_derivatives import rewrite_custom_derivative
from jfloat.transforms.packed_weights import to_model_value
from jfloat.transforms.rewriting import Context, Primal, Rewrites, evaluate_with_rewrites
from jfloat.transforms.rules import Decision, Rules
from jfloat.transforms.state import CallState, connect_state
from jfloat.transforms.tracing import ArgumentId, Trace, trace_function


class Call(NamedTuple):
    """A function, its arguments, and how to quantize it."""

    function: Callable[..., Any]
    arguments: dict[ArgumentId, Any]
    parameter_ids: Collection[ArgumentId]
    rules: Rules
    state: CallState
    draw_key: Callable[[], Array | None]
    is_whole_model: bool = True
    """False for a module's other methods, which may run only some of its matmuls, or none."""
    other_matrix_paths: Collection[str] = ()
    """If only a submodule is called, the paths of the matrices that other rules may be for."""

    def run(self) -> Any:
        """Return the function's result, with its matmuls quantized."""
        seed = as_seed(self.draw_key())
        with trace_function(self.function, self.arguments, self.parameter_ids) as trace:
            decisions = self._decide_recipes(trace)
            # This is empty unless the call has delayed scales or a monitor.
            aux_inputs = connect_state(decisions, self.state, (trace.inputs, trace.jaxpr.consts))
            rewrites, rewrite_inputs = create_rewrites(decisions, aux_inputs)
            context = Context(seed, rewrite_inputs)
            # This calls `MatmulRewrite.apply` for each matmul, and binds every other equation.
            outputs = evaluate_with_rewrites(trace.jaxpr, rewrites, context, trace.inputs)
            # A packed parameter that is only passed through, as NNX state is, stays packed.
            packed = {id(x): x.packed for x in trace.inputs if isinstance(x, LazyWeight)}
            return trace.build_result([packed.get(id(x)) or to_model_value(x) for x in outputs])

    def trace_and_decide(self) -> tuple[Trace, list[Decision]]:
        """Trace the function and apply the rules, without running it."""
        with trace_function(self.function, self.arguments, self.parameter_ids) as trace:
            return trace, self._decide_recipes(trace)

    def has_matmul(self) -> bool:
        """Trace the function, and return whether it has a matmul, whatever the rules say."""
        with trace_function(self.function, self.arguments, self.parameter_ids) as trace:
            return bool(_find_sites(trace))

    def _decide_recipes(self, trace: Trace) -> list[Decision]:
        inputs = zip(trace.parameter_paths, trace.inputs, strict=True)
        matrix_paths = [
            path for path, x in inputs if path is not None and getattr(x, "ndim", 0) > 1
        ]
        matrix_paths += self.other_matrix_paths
        return self.rules.decide(_find_sites(trace), None if self.is_whole_model else matrix_paths)


def _find_sites(trace: Trace) -> list[MatmulSite]:
    inputs = zip(trace.parameter_paths, trace.inputs, strict=True)
    return find_matmul_sites(trace.jaxpr, [Provenance.from_input(*pair) for pair in inputs])[0]


class Transformed(ABC):
    """A callable result of `transform`."""

    @abstractmethod
    def prepare_call(self, /, *args: Any, **kwargs: Any) -> Call:
        """Separate jfloat's keyword arguments from the original's, and find the parameters."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.prepare_call(*args, **kwargs).run()


class PerIterationInputs(NamedTuple):
    """The arrays of a `MatmulRewrite`, with a leading axis for each scan around the matmul."""

    config_index: Array | None = None
    aux: MatmulAuxInputs = MatmulAuxInputs()
    cond_marker: np.ndarray | None = None
    """Set for a matmul with an accumulator."""


class MatmulRewrite(NamedTuple):
    """The `Rewrite` that replaces one matmul equation by a quantized matmul."""

    configs: tuple[MatmulConfig | None, ...]
    """One, unless the layers of a scan have different recipes. `None` keeps the equation."""
    custom_derivative_inputs: tuple[Provenance, ...] = ()
    """The inputs of the enclosing function that has a custom derivative, if there is one."""
    has_weight_copies: bool = False
    """Whether the weight operand is a stack of one parameter's copies, one for each example."""

    @classmethod
    def from_site(cls, site: MatmulSite, recipes: Sequence[Recipe | None]) -> MatmulRewrite:
        """Create the rewrite that selects among `recipes` for `site`."""
        configs = tuple(None if r is None else _create_config(site, r) for r in recipes)
        return cls(configs, site.custom_derivative_inputs, _has_weight_copies(site))

    def apply(
        self,
        eqn: core.JaxprEqn,
        seed: Seed | None,
        inputs: PerIterationInputs | None,
        operands: Sequence[Value],
    ) -> list[Array]:
        """Evaluate `eqn` under this iteration's recipe."""
        config_index, aux, cond_marker = inputs or PerIterationInputs()

        def run_branch(
            config: MatmulConfig | None, aux: MatmulAuxInputs, *operands: Value
        ) -> Array:
            if config is None or not config.recipe.accumulator or cond_marker is None:
                return _run_matmul(eqn, config, aux, *operands)
            checked, index = list(operands), 0 if config.is_weight_on_left else 1
            if self.has_weight_copies:
                checked[index] = reject_weight_copies(config.recipe, to_model_value(checked[index]))
            y = _run_matmul(eqn, config, aux, *checked)
            return reject_batched_cond(config.recipe, y, cond_marker)

        branches = [functools.partial(run_branch, config) for config in self.configs]
        if config_index is None:
            return [branches[0](aux._replace(seed=seed), *operands)]
        return [lax.switch(config_index, branches, aux._replace(seed=seed), *operands)]

    def wrap_custom_derivative(self, eqn: core.JaxprEqn, primal: Primal) -> Primal:
        """Apply this recipe also to the matmuls in the derivative rule of the enclosing `eqn`."""
        assert self.configs[0] is not None
        recipe, provenances = self.configs[0].recipe, self.custom_derivative_inputs
        create = functools.partial(_create_derivative_rewrites, recipe)
        function = rewrite_custom_derivative(eqn, primal, recipe, provenances, create)
        return _check_shared_gradients(recipe, function)


def _has_weight_copies(site: MatmulSite) -> bool:
    """Return whether data has added a batch axis to the weight, as a `vmap` of a `cond` does."""
    weight, shape = site.weight, jaxpr_utils.get_shape(site.eqn.invars[site.weight_index])
    data_axes = weight.axes.spanned - weight.axes.parameter
    batch_axes = jaxpr_utils.get_batch_axes(site.eqn, site.weight_index)
    return weight.kind == Kind.MIXED and any(a in data_axes and shape[a] > 1 for a in batch_axes)


def _check_shared_gradients(recipe: Recipe, function: Primal) -> Primal:
    """JAX sums a custom rule's gradients over a `vmap` in float32, and not by the accumulator."""

    def call_checked(seed: Seed | None, operands: Sequence[Value]) -> Sequence[Value]:
        floats = [x for x in operands if isinstance(x, Array) and is_float_array(x)]
        results = function(seed, operands)
        return [reject_shared_gradients(recipe, y, floats) for y in results]

    return call_checked if recipe.accumulator else function


def _run_matmul(
    eqn: core.JaxprEqn, config: MatmulConfig | None, aux: MatmulAuxInputs, *operands: Value
) -> Array:
    name, params, (lhs, rhs) = eqn.primitive.name, eqn.params, operands[:2]
    if config is None:
        return bind_equation(eqn, [to_model_value(x) for x in operands])[0]
    if name == jaxpr_utils.DOT:
        return jfloat_dot_general(
            lhs, rhs, aux, config, params["dimension_numbers"], params["out_sharding"]
        )
    if config.recipe.is_unquantized and not any(isinstance(x, LazyWeight) for x in (lhs, rhs)):
        exact_eqn = eqn.replace(params={**params, "precision": (lax.Precision.HIGHEST,) * 2})
        x, w = (rhs, lhs) if config.is_weight_on_left else (lhs, rhs)
        return attach_report(config, bind_equation(exact_eqn, operands)[0], x, w, aux)
    sharding = jaxpr_utils.get_array_type(eqn.outvars[0]).sharding
    if name == jaxpr_utils.CONV:
        conv_params = ConvParams(*(params[field] for field in ConvParams._fields))
        return jfloat_conv_general_dilated(lhs, rhs, aux, config, conv_params, sharding)
    if config.is_weight_on_left:
        raise NotImplementedError(
            "a ragged_dot must have its weights on the right; got them on the left: give it the "
            "rule None"
        )
    rhs = rhs if jaxpr_utils.get_contracting_axes(eqn, 1) == (1,) else rhs.mT
    return jfloat_ragged_dot(lhs, rhs, aux._replace(group_sizes=operands[2]), config, sharding)


def create_rewrites(
    decisions: Sequence[Decision], aux_inputs: Mapping[Address, MatmulAuxInputs]
) -> tuple[Rewrites, list[PerIterationInputs]]:
    """Return a rewrite and its inputs for each matmul that has a recipe in any layer."""
    rewrites, inputs = [], []
    for address, group in itertools.groupby(
        decisions, lambda decision: decision.site.location.address
    ):
        site_decisions = list(group)
        site = site_decisions[0].site
        recipes = list(dict.fromkeys(decision.effective_recipe for decision in site_decisions))
        if not any(recipes):
            continue
        config_index = None
        if len(recipes) > 1:
            by_layer = np.zeros(site.location.stack_shape, np.int32)
            for decision in site_decisions:
                by_layer[*np.transpose(decision.layer_indices)] = recipes.index(
                    decision.effective_recipe
                )
            config_index = site.location.broadcast_to_iterations(by_layer)
        rewrites.append((address, MatmulRewrite.from_site(site, recipes)))
        has_accumulator = any(recipe and recipe.accumulator for recipe in recipes)
        marker = create_cond_marker(site.location.iteration_shape) if has_accumulator else None
        aux = aux_inputs.get(address, MatmulAuxInputs())
        inputs.append(PerIterationInputs(config_index, aux, marker))
    return tuple(rewrites), inputs


def _create_config(
    site: MatmulSite, recipe: Recipe, gradient_matmul: str | None = None
) -> MatmulConfig:
    lhs_axes, rhs_axes = (tuple(sorted(operand.varying_axes)) for operand in site.operands)
    varying_axes = (rhs_axes, lhs_axes) if site.is_weight_on_left else (lhs_axes, rhs_axes)
    dtype = jaxpr_utils.get_dtype(site.eqn.outvars[0])
    return MatmulConfig(recipe, dtype, site.is_weight_on_left, gradient_matmul, varying_axes)


def _create_derivative_rewrites(recipe: Recipe, sites: Sequence[MatmulSite]) -> Rewrites:
    """In a derivative rule, gradient @ weight is a dgrad, and gradient @ anything else a wgrad."""
    rewrites = []
    for site in (site for site in sites if site.exemption_reason is None):
        if site.location.unsupported_reason:
            raise NotImplementedError(
                f"a matmul in the custom derivative of {site.name!r} cannot be quantized: "
                f"{site.location.unsupported_reason}. Give the function's matmuls the rule None"
            )
        (lhs, rhs), gradient_matmul = site.operands, None
        if lhs.is_gradient or rhs.is_gradient:
            site = site._replace(is_weight_on_left=not lhs.is_gradient)
            other = rhs if lhs.is_gradient else lhs
            gradient_matmul = "dgrad" if other.is_weight_like else "wgrad"
        configs = (_create_config(site, recipe, gradient_matmul),)
        rewrite = MatmulRewrite(configs, site.custom_derivative_inputs)
        rewrites.append((site.location.address, rewrite))
    return tuple(rewrites)
