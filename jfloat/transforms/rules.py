"""Which matmuls get which recipe."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from jfloat.interpreter import Address
from jfloat.matmuls import Recipe, RecipeLike, as_recipe
from jfloat.transforms.analysis import MatmulSite

type RulesLike = RecipeLike | Mapping[str, RecipeLike | None]
type LayerIndex = tuple[int, ...]
"""The index of a layer in each scanned stack around a matmul."""

_NO_WEIGHT = "no weight"


class Decision(NamedTuple):
    """The recipe of one matmul, in some or all of the layers of its stacks."""

    site: MatmulSite
    recipe: Recipe | None
    reason: str
    """The rule that matched, or why none did."""
    layer_subset: tuple[LayerIndex, ...] | None = None
    """The layers that it applies to, unless it applies to all."""

    @property
    def layer_indices(self) -> Sequence[LayerIndex]:
        """The layers that it applies to. A matmul outside any stack has the one layer ()."""
        return self.layer_subset or _list_layers(self.site)

    @property
    def effective_recipe(self) -> Recipe | None:
        """`recipe`. A packed weight without one gets "fp32", whose matmul keeps it packed."""
        site, location = self.site, self.site.location
        is_blocked = (
            location.unsupported_reason
            or location.custom_derivative_address
            or site.exemption_reason
        )
        return self.recipe or (Recipe() if site.weight.packing and not is_blocked else None)


@dataclass(frozen=True)
class Rules:
    """Globs over the names of matmuls, in order, each with a recipe or `None`."""

    pairs: tuple[tuple[str, Recipe | None], ...]

    @classmethod
    def parse(cls, rules: RulesLike) -> Rules:
        """Validate the `recipe_or_rules` of `transform`. A single recipe means {"*": recipe}."""
        if not isinstance(rules, Mapping):
            return cls((("*", as_recipe(rules)),))
        if not rules or not all(isinstance(glob, str) for glob in rules):
            raise ValueError(
                f"rules must map globs to recipes, such as {{'*': 'fp8'}}; got {rules!r}"
            )
        return cls(tuple((glob, None if r is None else as_recipe(r)) for glob, r in rules.items()))

    @property
    def is_delayed(self) -> bool:
        """Whether any recipe has a delayed scale."""
        return any(recipe and recipe.get_history_lengths() for _, recipe in self.pairs)

    def find_glob(self, name: str, layer: LayerIndex = ()) -> str | None:
        """Return the first glob that matches the matmul `name` in `layer`."""
        return next((glob for glob, _ in self.pairs if _matches(glob, name, layer)), None)

    def decide(
        self, sites: Sequence[MatmulSite], model_paths: Collection[str] | None
    ) -> list[Decision]:
        """Return the decisions for `sites`. Raise for an unused rule or an unmatched weight.

        Args:
            model_paths: if the call runs only part of a model, the paths of all the model's
                matrices, because a rule may be meant for one of the others.
        """
        if not sites and model_paths is None:
            raise ValueError(
                "there is no matmul to quantize: the call runs no dot, einsum or @ on JAX arrays"
            )
        decisions = [decision for site in sites for decision in self._decide_site(site)]
        _check_custom_derivatives(decisions)
        _check_unambiguous(decisions)
        self._check_all_used(sites, model_paths or ())
        return decisions

    def _check_all_used(self, sites: Sequence[MatmulSite], model_paths: Collection[str]) -> None:
        layers = [
            (name, layer)
            for site in sites
            if site.exemption_reason is None
            for name in (site.name, *site.weight.component_paths)
            for layer in self._list_distinct_layers(site)
        ]
        used_globs = {self.find_glob(*layer) for layer in layers} | set(
            map(self.find_glob, model_paths)
        )
        for glob, _ in self.pairs:
            # In the rest of the model, any weight may be a stack or precede a weightless matmul.
            prefix = "@" if glob.startswith("@") else ""
            path_glob = glob.partition(":" if prefix else "#")[0]
            may_match = (prefix or "#" in glob) and any(
                fnmatchcase(prefix + path, path_glob) for path in model_paths
            )
            if glob not in used_globs and not may_match:
                raise ValueError(_describe_unused_rule(glob, layers))

    def _list_distinct_layers(self, site: MatmulSite) -> list[LayerIndex]:
        """Return the layers of `site` that the rules can distinguish."""
        has_layer_rule = any("#" in glob for glob, _ in self.pairs)
        return (_list_layers(site) if has_layer_rule else []) or [()]

    def _decide_site(self, site: MatmulSite) -> list[Decision]:
        layers_by_outcome = defaultdict(list)
        for layer in self._list_distinct_layers(site):
            layers_by_outcome[self._decide_layer(site, layer)].append(layer)
        is_split = len(layers_by_outcome) > 1
        return [
            Decision(site, recipe, reason, tuple(layers) if is_split else None)
            for (recipe, reason), layers in layers_by_outcome.items()
        ]

    def _decide_layer(self, site: MatmulSite, layer: LayerIndex) -> tuple[Recipe | None, str]:
        if site.exemption_reason:
            return None, site.exemption_reason
        glob = self.find_glob(site.name, layer)
        hint = _suggest_exemption(site.name)
        if glob is None and site.has_weight:
            raise ValueError(f"no rule matches the weight {site.name!r}. {hint}, or end with '*'")
        if glob is None:
            return None, _NO_WEIGHT
        recipes = dict(self.pairs)
        recipe, reason = recipes[glob], f"rule {glob!r}"
        for path in sorted(site.weight.component_paths):
            if (other_glob := self.find_glob(path, layer)) is None or recipes[other_glob] != recipe:
                raise ValueError(
                    f"the weights {site.name!r} and {path!r} are concatenated or selected between "
                    "in one matmul, which has one recipe: write rules that give both the same one"
                )
        if recipe is not None and site.location.unsupported_reason:
            raise NotImplementedError(
                f"the matmul {site.name!r} cannot be quantized: "
                f"{site.location.unsupported_reason}. {hint}, as the first rule"
            )
        if (packing := site.weight.packing) is not None:
            reason += f", packed as {packing.quantizer.short_name}"
            if recipe is not None:
                packing.check_matmul(site.name, site.eqn, site.weight_index)
                recipe = recipe.adapt_to_packed_weight()
        return recipe, reason


def format_layer_name(name: str, layer: LayerIndex) -> str:
    """Append the layer's indices to the name of a matmul, as in "stack/kernel#3"."""
    return name + "".join(f"#{index}" for index in layer)


def escape_glob(name: str) -> str:
    """Return a glob that matches only `name`."""
    return "".join(f"[{character}]" if character in "*?[" else character for character in name)


def _matches(glob: str, name: str, layer: LayerIndex) -> bool:
    """Only a glob that starts with @ matches a weightless matmul, and only one with # a layer."""
    matches_layer = "#" in glob and fnmatchcase(format_layer_name(name, layer), glob)
    return glob.startswith("@") == name.startswith("@") and (
        fnmatchcase(name, glob) or matches_layer
    )


def _list_layers(site: MatmulSite) -> list[LayerIndex]:
    return list(itertools.product(*map(range, site.location.stack_shape)))


def _suggest_exemption(name: str) -> str:
    return f"To leave it unquantized, add the rule {{{escape_glob(name)!r}: None}}"


def _check_unambiguous(decisions: Sequence[Decision]) -> None:
    """A matmul that may be a layer needs a rule, even one that leaves it unquantized."""
    sites = [d.site for d in decisions if d.reason == _NO_WEIGHT and d.site.ambiguity_reason]
    if not sites:
        return
    name = sites[0].name
    hint = _suggest_exemption(name)
    if not sites[0].location.unsupported_reason:
        hint += ", and to quantize it give that rule a recipe"
    if others := [site.name for site in sites if site.name != name]:
        hint += f". {len(others)} more need a rule, starting with {others[0]!r}; '@*' matches all"
    raise ValueError(f"the matmul {name!r} {sites[0].ambiguity_reason}. {hint}")


def _check_custom_derivatives(decisions: Sequence[Decision]) -> None:
    """The matmuls of a derivative rule have no names, so they take their function's one recipe."""
    first_decisions: dict[Address, Decision] = {}
    for decision in decisions:
        site, recipe = decision.site, decision.recipe
        if (address := site.location.custom_derivative_address) is None or site.exemption_reason:
            continue
        if (first := first_decisions.setdefault(address, decision)).recipe != recipe:
            example = {escape_glob(x.name): None for x in (first.site, site)}
            raise NotImplementedError(
                f"the matmuls {first.site.name!r} and {site.name!r} are in one function with a "
                "custom derivative, which has one recipe for all its matmuls and layers: write "
                f"rules that give both the same recipe, such as {example}"
            )
        if recipe is not None and recipe.get_history_lengths():
            raise NotImplementedError(
                f"the matmul {site.name!r} is in a function with a custom derivative, where "
                "delayed scaling is not supported: give it a recipe such as 'fp8'"
            )


def _describe_unused_rule(glob: str, layers: Sequence[tuple[str, LayerIndex]]) -> str:
    if any(_matches(glob, *layer) for layer in layers):
        return (
            f"the rule {glob!r} applies to no matmul, because earlier rules match first: move it up"
        )
    names = dict.fromkeys(format_layer_name(*layer) for layer in layers)
    closest = difflib.get_close_matches(glob, names, n=5, cutoff=0)
    hint = f"The closest names are {', '.join(closest)}" if closest else "No matmul has a weight"
    return f"the rule {glob!r} matches no matmul: correct it or remove it. {hint}"
