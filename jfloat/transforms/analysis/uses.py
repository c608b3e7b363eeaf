"""Roles that only show in how a matmul's result is used.

`latents @ W` and LoRA's `A @ B` both multiply two parameters, and a power iteration's `u @ W`
looks like a layer.
"""

import itertools
from collections.abc import Iterator

from jfloat.transforms.analysis.provenance import BitSet, Kind, Provenance
from jfloat.transforms.analysis.roles import Ambiguity, Matmul, Priority, Role

type Roles = dict[int, Role]
"""By the index of a matmul, the role that its uses have shown."""


def find_roles(matmuls: dict[int, Matmul], layer_outputs: BitSet, known: Roles) -> Roles:
    """Return `known` and the roles that follow from it.

    Args:
        layer_outputs: the matmuls whose result gets a bias or a nonlinearity, or meets activations.
    """
    roles = known | dict.fromkeys(_find_attention_scores(matmuls, known), Role.WEIGHTLESS)
    roles |= dict.fromkeys(_find_learned_layers(matmuls, layer_outputs, roles), Role.LAYER)
    return roles | dict.fromkeys(_find_weight_statistics(matmuls, roles), Role.WEIGHT_STATISTIC)


def _list_members(bits: BitSet) -> Iterator[int]:
    while bits:
        yield (index := bits.bit_length() - 1)
        bits ^= 1 << index


def _find_attention_scores(matmuls: dict[int, Matmul], roles: Roles) -> Iterator[int]:
    """Yield the matmuls that seem to have a weight, but whose softmax averages over tokens."""

    def list_parameters(x: Provenance) -> set[str]:
        """Return the paths of `x` and of the operands of the matmuls that produced it."""
        sources = (matmuls[i].provenances for i in _list_members(x.sources.direct) if i in matmuls)
        return {y.path for y in itertools.chain([x], *sources) if y.has_parameter}

    for matmul in matmuls.values():
        for probabilities, values in (matmul.operands, matmul.operands[::-1]):
            if not probabilities.provenance.is_probability or values.priority > Priority.PRODUCT:
                continue
            has_rows = not probabilities.provenance.axes.rows.isdisjoint(
                probabilities.contracting_axes
            )
            for index in _list_members(probabilities.provenance.sources.exponentiated):
                if index not in matmuls:
                    continue
                role, weight_index, ambiguity = matmuls[index].classify(roles.get(index))
                weight = matmuls[index].operands[weight_index]
                is_suspect = ambiguity in (Ambiguity.PROJECTED, Ambiguity.GENERATED) or (
                    role == Role.LAYER and weight.priority <= Priority.PRODUCT
                )
                # Learned or embedded keys have no rows yet, but the values have the same origin.
                if is_suspect and (
                    has_rows
                    or list_parameters(weight.provenance) & list_parameters(values.provenance)
                ):
                    yield index


def _find_learned_layers(
    matmuls: dict[int, Matmul], layer_outputs: BitSet, roles: Roles
) -> Iterator[int]:
    """Yield the products of weights whose result is an activation instead of a weight."""
    weight_factors = 0
    for index, matmul in reversed(matmuls.items()):
        role, weight_index, _ = matmul.classify(roles.get(index))
        # A constant or a mixed factor may be a batch, so such a product must prove to be a weight.
        may_be_batch = any(x.kind != Kind.PARAMETER for x in matmul.provenances)
        is_factor = weight_factors >> index & 1
        is_layer = layer_outputs >> index & 1 or (may_be_batch and not is_factor)
        if role == Role.WEIGHT_PRODUCT and is_layer:
            yield index
            role, weight_index, _ = matmul.classify(Role.LAYER)
        for operand_index, operand in enumerate(matmul.provenances):
            is_averaged = matmul.has_attention_operand[1 - operand_index]
            if role == Role.WEIGHT_PRODUCT:
                weight_factors |= operand.sources.all if is_factor else 0
            elif role == Role.LAYER and operand_index == weight_index and not is_averaged:
                weight_factors |= operand.sources.all
            elif role != Role.WEIGHT_STATISTIC:
                layer_outputs |= operand.sources.direct


def _find_weight_statistics(matmuls: dict[int, Matmul], roles: Roles) -> Iterator[int]:
    """Yield the matmuls that apply a weight to other data than its layer's, only to adjust it."""
    classifications = {index: m.classify(roles.get(index)) for index, m in matmuls.items()}
    paths: dict[int, str] = {}
    for index, matmul in reversed(matmuls.items()):
        role, weight_index, _ = classifications[index]
        weight, other = matmul.provenances[weight_index], matmul.provenances[1 - weight_index]
        if role != Role.LAYER or index in paths:
            continue
        pending = weight.sources.all
        while pending:
            source_index = pending.bit_length() - 1
            pending ^= 1 << source_index
            if source_index in paths or source_index not in matmuls:
                continue
            source, (role, weight_index, _) = matmuls[source_index], classifications[source_index]
            is_own = role == Role.WEIGHTLESS or (
                role == Role.LAYER and source.provenances[weight_index].path == weight.path
            )
            if is_own and not any(x.inputs & other.inputs for x in source.provenances):
                paths[source_index] = weight.path
                pending |= source.provenances[0].sources.all | source.provenances[1].sources.all

    # A result that is also used in any other way is no statistic, nor is what it is computed from.
    while paths:
        used = 0
        for index, matmul in matmuls.items():
            role, weight_index, _ = classifications[index]
            for operand_index, operand in enumerate(matmul.provenances):
                is_weight = role == Role.LAYER and operand_index == weight_index
                used |= 0 if index in paths or is_weight else operand.sources.all
        if not any(used >> index & 1 for index in paths):
            break
        paths = {index: path for index, path in paths.items() if not used >> index & 1}
    measured = {paths[index] for index in paths if classifications[index].role == Role.LAYER}
    yield from (index for index, path in paths.items() if path in measured)
