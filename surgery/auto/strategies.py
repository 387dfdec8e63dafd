"""The ways to spread one component. None of them approximates."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from surgery.auto.components import Component, Kind
from surgery.display.text import counted
from surgery.mesh.automatic import shorter_side
from surgery.mesh.mesh import AXES, SPATIAL, product, spanned
from surgery.passes import ShardWeightsPass
from surgery.registry.compose import resolve
from surgery.registry.names import name_of

#: The pass that each mesh axis calls for.
_PASSES = {
    "data": "data_parallel",
    "cfg": "cfg_parallel",
    "tensor": "tensor_parallel",
    "pipeline": "pipeline_parallel",
    "ulysses": "ulysses",
    "ring": "ring",
} | dict.fromkeys(SPATIAL, "vae_fast")
BATCH_AXES = ("data", "cfg")
#: The axes that spread the work on one sample.
INNER_AXES = {
    Kind.TRANSFORMER: ("pipeline", "ring", "ulysses", "tensor"),
    Kind.CONVOLUTIONAL: SPATIAL,
    Kind.OTHER: (),
}

# Ulysses gives each rank whole heads. If the busiest has this much above the mean, a ring is faster.
_MOST_IMBALANCE = 1.2
# Beyond this many stripes, halos are a large part of each.
_MOST_STRIPES = 8


@dataclass(frozen=True)
class Strategy:
    """Passes by name, and the sizes of their mesh. With no sizes, every rank does all the work."""

    passes: tuple[str, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    why: str = field(default="", compare=False)

    @staticmethod
    def on(sizes: Mapping[str, int], why: str, axes: tuple[str, ...] = AXES) -> "Strategy":
        """The passes for those of ``axes`` that have several ranks."""
        passes = (name for axis, name in _PASSES.items() if axis in axes and sizes.get(axis, 1) > 1)
        return Strategy(tuple(dict.fromkeys(passes)), sizes, why)

    @property
    def weight_shards(self) -> int:
        """Into how many parts it splits the weights."""
        axes = [axis for axis in ("tensor", "pipeline") if _PASSES[axis] in self.passes]
        axes += spanned(ShardWeightsPass.axes) * ("shard_weights" in self.passes)
        return math.prod(self.sizes.get(axis, 1) for axis in axes)

    def fully_sharded(self) -> "Strategy":
        return replace(self, passes=(*self.passes, "shard_weights"))

    def __str__(self) -> str:
        return f"{', '.join(self.passes)} on {product(self.sizes)}" if self.sizes else "not splitting"


def unsplit(component: Component, why: str = "") -> Strategy:
    """Only what pays on one device too."""
    tuning = [name_of(instance) for instance in resolve("vae_fast") if not instance.axes]
    return Strategy(tuple(tuning) if component.kind is Kind.CONVOLUTIONAL else (), why=why)


def by_structure(
    component: Component, ranks: int, per_node: int, outer: Mapping[str, int] | None = None
) -> Strategy:
    """What shares out the work of any call, even of one sample. ``outer`` axes get their ranks first.

    So it never splits the branches of guidance by itself: a model's structure does not show if it has any.
    """
    spread = {Kind.TRANSFORMER: _sequence, Kind.CONVOLUTIONAL: _space, Kind.OTHER: _batch}[component.kind]
    strategy = _strategy(
        outer or {}, *spread(component, ranks // math.prod((outer or {}).values()), per_node)
    )
    if "vae_fast" in strategy.passes:
        return strategy
    return replace(strategy, passes=strategy.passes + unsplit(component).passes)


def alternatives(
    component: Component, ranks: int, per_node: int, samples: int, branches: int
) -> Iterator[Strategy]:
    """What is worth pricing for calls on so many ``samples``, made so many times on the same latents."""
    batches = [
        {},
        {"data": math.gcd(samples, ranks)},
        {"cfg": math.gcd(branches, ranks) if samples == 1 else 1},
    ]
    for outer in batches:
        yield by_structure(component, ranks, per_node, outer)
        left = ranks // math.prod(outer.values())
        if left == 1:
            continue
        if component.kind is Kind.CONVOLUTIONAL and _has_height(component):
            yield _strategy(outer, _grid(left), "shards the height and the width of its activations")
        if component.kind is Kind.CONVOLUTIONAL and component.attention and not component.is_autoencoder:
            yield _strategy(outer, *_sequence(component, left, per_node))


def _strategy(outer: Mapping[str, int], inner: Mapping[str, int], why: str) -> Strategy:
    sizes = {axis: size for axis in AXES if (size := outer.get(axis, 1) * inner.get(axis, 1)) > 1}
    parts = {"data": "splits the batch", "cfg": "runs the branches of guidance side by side"}
    reasons = [text for axis, text in parts.items() if outer.get(axis, 1) > 1]
    return Strategy.on(sizes, " and ".join(dict.fromkeys(reasons + [why] * (math.prod(inner.values()) > 1))))


def _sequence(component: Component, ranks: int, per_node: int) -> tuple[dict[str, int], str]:
    """Ulysses within a node, as far as the heads go round, and a ring over the rest."""
    near, heads = ranks if per_node % ranks == 0 else math.gcd(ranks, per_node), component.heads
    ulysses = max(
        size
        for size in range(1, near + 1)
        if near % size == 0 and (heads is None or math.ceil(heads / size) * size <= _MOST_IMBALANCE * heads)
    )
    why = "shards its sequence"
    if ulysses < near and heads:
        why += f", with a ring since {counted(heads, 'head')} can't be shared evenly by {near} ranks"
    elif near < ranks:
        why += ", with a ring between the nodes, which overlaps its transfers with attention"
    return {"ring": ranks // ulysses, "ulysses": ulysses}, why


def _space(component: Component, ranks: int, per_node: int) -> tuple[dict[str, int], str]:
    if ranks > _MOST_STRIPES and _has_height(component) and shorter_side(ranks) > 1:
        return _grid(ranks), "shards the height and the width of its activations, which keeps halos small"
    return {"width": ranks}, "shards the width of its activations"


def _batch(component: Component, ranks: int, per_node: int) -> tuple[dict[str, int], str]:
    return {"data": ranks}, "splits the batch"


def _grid(ranks: int) -> dict[str, int]:
    return {"height": shorter_side(ranks), "width": ranks // shorter_side(ranks)}


def _has_height(component: Component) -> bool:
    return any(len(conv.kernel_size) > 1 for conv in component.convolutions)
