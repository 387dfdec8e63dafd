"""Splitting weights, if they don't fit."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from surgery.auto.components import Component, Kind, weights_of
from surgery.auto.strategies import Strategy, by_structure
from surgery.layers.quantised import is_quantised
from surgery.sharding.weights import obstacle


def weight_bytes(modules: Iterable[nn.Module]) -> int:
    return sum(map(_stored_bytes, weights_of(modules)))


def bytes_saved(strategies: Mapping[Component, Strategy]) -> int:
    """What each rank need not store of the weights, roughly."""
    saved = 0
    for component, strategy in strategies.items():
        fused = weights_of(x for x in component.module.modules() if isinstance(x, nn.RNNBase))
        others = (x for x in weights_of([component.module]) if id(x) not in {*map(id, fused)})
        splittable = (x for x in others if is_quantised(x) or not obstacle(x))
        matrices = sum(_stored_bytes(x) for x in splittable if x.ndim > 1)
        saved += matrices - matrices // strategy.weight_shards
    return saved


def ways_to_save(
    strategies: Mapping[Component, Strategy], ranks: int, per_node: int, fixed: Iterable[Component]
) -> Iterator[tuple[Component, Strategy]]:
    """Strategies that store less, those that cost the least time first. The ``fixed`` keep their mesh.

    A text encoder runs once for each request, and a denoiser in every step.
    """
    order = sorted(strategies, key=lambda each: (not each.reads_tokens, -weight_bytes([each.module])))
    free = [component for component in order if component not in {*fixed}]
    for component in order:
        if component in free and _suits_tensor_parallel(component) and ranks <= per_node:
            yield component, Strategy.on({"tensor": ranks}, "splits its linear layers")
        elif component in free and not strategies[component].sizes:
            yield component, by_structure(component, ranks, per_node).fully_sharded()
        else:
            yield component, strategies[component].fully_sharded()
    for component in free:  # the branches of guidance each need all the weights
        if "cfg" in strategies[component].sizes:
            yield component, by_structure(component, ranks, per_node).fully_sharded()


def _suits_tensor_parallel(component: Component) -> bool:
    """It sends activations and not weights, which is far less for a few tokens, as in generation."""
    is_plain = not any(map(obstacle, weights_of([component.module])))
    return component.reads_tokens and component.kind is Kind.TRANSFORMER and is_plain


def _stored_bytes(weight: Tensor) -> int:
    """A quantised weight holds other tensors, and has the dtype that it stands for."""
    if flatten := getattr(weight, "__tensor_flatten__", None):
        return sum(_stored_bytes(getattr(weight, name)) for name in flatten()[0])
    return weight.nbytes if weight.layout == torch.strided else 0
