"""Deciding what to do with each component."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch.jit import ScriptModule

from surgery.analysis.planning.hardware import Hardware
from surgery.auto.components import Component, Kind, parameter_count
from surgery.auto.example import Recording
from surgery.auto.given import on_given_mesh
from surgery.auto.memory import bytes_saved, ways_to_save, weight_bytes
from surgery.auto.pricing import cheapest, prices
from surgery.auto.strategies import Strategy, by_structure, unsplit
from surgery.comm.world import ranks_per_node
from surgery.display.units import quantity, seconds
from surgery.integrations.pipelines import is_offloaded
from surgery.mesh.mesh import Mesh
from surgery.mesh.topology import Topology
from surgery.passes._boundaries import entry_points
from surgery.rewrite.paths import modules_in

# On a prompt's few tokens, a text encoder with fewer parameters keeps no accelerator busy.
_LARGE_TEXT_ENCODER = 10**9
# Of the memory, where no example shows what activations take.
_FOR_ACTIVATIONS = 0.25


class Choice:
    """A strategy for each of ``components``, and the reasons for it. It starts from their structure.

    Args:
        root: The object that holds them. All its weights take memory.
    """

    def __init__(self, root: Any, components: Sequence[Component], ranks: int, hardware: Hardware) -> None:
        self._ranks, self._per_node, self._hardware = ranks, ranks_per_node(), hardware
        self._weight_bytes = weight_bytes(x for x in modules_in(root).values() if not is_offloaded(x))
        self._components = components
        self._activation_bytes: dict[Component, int] = {}
        #: Those whose mesh the user has given.
        self.fixed: set[Component] = set()
        self.details: dict[Component, list[str]] = defaultdict(list)
        self.strategies = {component: self._by_structure(component) for component in components}

    def follow(self, given: Mesh | Topology) -> None:
        """Use the user's mesh wherever it suits."""
        for component, before in self.strategies.items():
            is_helper = bool(self._components[1:]) and (component.is_autoencoder or component.reads_tokens)
            strategy = on_given_mesh(component, given, is_helper)
            if strategy is not None and before.sizes:
                self.strategies[component] = (
                    strategy if strategy.passes else unsplit(component, "no axis of the given mesh suits it")
                )
                self.fixed.add(component)
        if self._ranks > 1 and not any(self.strategies[component].sizes for component in self.fixed):
            kinds = " and ".join(dict.fromkeys(component.kind.value for component in self._components))
            raise ValueError(f"no axis of the mesh {given} suits {kinds}: leave mesh= out to have it chosen")

    def price(self, recording: Recording) -> None:
        """Take the fastest strategy for each component that the example has called."""
        room = self._hardware.memory - self._weight_bytes / self._ranks
        for component in (each for each in self._components if each not in self.fixed):
            if not (workloads := recording.workloads.get(component.path)):
                gap = recording.gaps[component.path]
                self.details[component].append(f"its structure decided, since the example {gap}")
            elif not (found := prices(component, workloads, self._ranks, self._per_node, self._hardware)):
                self.details[component].append("its structure decided, since plan can't simulate its calls")
            else:
                best = cheapest(found, room)
                self._activation_bytes[component] = best.activation_bytes
                self.strategies[component] = (
                    best.strategy
                    if best.strategy.sizes
                    else unsplit(component, "no mesh is clearly faster on the example")
                )
                self.details[component] += (
                    f"modelled for the example, {price.strategy}: {seconds(price.seconds)}, "
                    f"{quantity(price.activation_bytes, 'B')} beside the weights"
                    for price in found
                )

    def fit(self) -> None:
        """Split weights until the rest leave room for the activations."""
        memory = self._hardware.memory
        reserve = self._activation_reserve()
        room = f"{quantity(memory, 'B')}, of which activations need about {quantity(reserve, 'B')}"
        resident = {
            c: each for c, each in self.strategies.items() if not is_offloaded(c.module) and _is_callable(c)
        }
        for component, leaner in ways_to_save(resident, self._ranks, self._per_node, self.fixed):
            if (stored := self._stored_bytes()) + reserve <= memory:
                return
            if bytes_saved({component: leaner}) > bytes_saved({component: self.strategies[component]}):
                self.strategies[component] = leaner
                self.details[component].append(
                    f"its weights are split, since a rank would else store {quantity(stored, 'B')} in {room}"
                )
        if (stored := self._stored_bytes()) + reserve > memory:
            warnings.warn(
                f"the model may not fit: each rank stores {quantity(stored, 'B')} of weights in {room}",
                stacklevel=6,
            )

    def reasons(self, component: Component) -> tuple[str, ...]:
        strategy = self.strategies[component]
        kind = "a scripted model" if isinstance(component.module, ScriptModule) else component.kind.value
        what = f"{kind} with {quantity(weight_bytes([component.module]), 'B')} of weights"
        if not strategy.sizes:
            return f"{what}, left whole on every rank: {strategy.why}", *self.details[component]
        whole = ["this choice keeps its weights whole on every rank"] * (strategy.weight_shards == 1)
        return f"{what}. It gets {strategy}, which {strategy.why}", *self.details[component], *whole

    def _activation_reserve(self) -> float:
        """The planned peak. A share of the memory stands in for what was not planned, but for a prompt."""
        planned = self._activation_bytes
        others = (c for c, strategy in self.strategies.items() if strategy.sizes and c not in planned)
        is_open = not planned or any(not component.reads_tokens for component in others)
        return max([*planned.values(), _FOR_ACTIVATIONS * self._hardware.memory * is_open])

    def _stored_bytes(self) -> int:
        return self._weight_bytes - bytes_saved(self.strategies)

    def _by_structure(self, component: Component) -> Strategy:
        others = [parameter_count([each.module]) for each in self._components if each is not component]
        size = parameter_count([component.module])
        if self._ranks == 1:
            return unsplit(component, "the job has one rank")
        if not _is_callable(component):
            return Strategy(why="it has no Python forward, encode or decode to rewrite")
        if component.reads_tokens and size < min(_LARGE_TEXT_ENCODER, max(others, default=0) / 2):
            return unsplit(component, "it reads a prompt, and is too small for sharding that to pay")
        if component.kind is Kind.OTHER and others:
            return unsplit(component, "it is no transformer and no convolutional network")
        return by_structure(component, self._ranks, self._per_node)


def _is_callable(component: Component) -> bool:
    return not isinstance(component.module, ScriptModule) and bool(entry_points({"": component.module}))
