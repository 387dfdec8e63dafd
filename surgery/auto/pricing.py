"""Comparing strategies with the planner."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from surgery.analysis.call import ModelCall
from surgery.analysis.planning.comparison import TIE
from surgery.analysis.planning.hardware import Hardware, with_communicators
from surgery.analysis.planning.simulate import SimulationError, Simulator
from surgery.auto.components import Component
from surgery.auto.example import Workload
from surgery.auto.strategies import Strategy, alternatives, by_structure, unsplit
from surgery.registry.compose import resolve

# Each takes a simulation for each strategy. A language model's calls all differ in shape.
_MOST_WORKLOADS = 3


class Price(NamedTuple):
    """The modelled time of a request's calls of a component, and the memory that they need beside weights."""

    strategy: Strategy
    seconds: float
    activation_bytes: int


def _call_all(holder: SimpleNamespace, *calls: tuple[Any, ...]) -> list[Any]:
    return [ModelCall(*call)(holder.module) for call in calls]


def prices(
    component: Component, workloads: Sequence[Workload], ranks: int, per_node: int, hardware: Hardware
) -> list[Price]:
    """Of not splitting, and then of each alternative. Empty if the component can't be simulated."""
    workloads, heaviest = workloads[:_MOST_WORKLOADS], workloads[0]
    strategies = [unsplit(component)]
    for strategy in alternatives(component, ranks, per_node, heaviest.samples, len(heaviest.calls)):
        if strategy.passes and strategy not in strategies:
            strategies.append(strategy)
    found = list(_priced(component, strategies, workloads, ranks, hardware))
    needed = [strategies[0], by_structure(component, ranks, per_node)]
    return found if all(any(price.strategy == each for price in found) for each in needed) else []


def cheapest(found: Sequence[Price], room: float) -> Price:
    """The fastest whose activations fit in ``room``, or else the leanest.

    Splitting has to be clearly faster than not splitting. So has spreading guidance against the other ways,
    since it leaves half of the ranks idle in a request without guidance.
    """

    def with_margins(price: Price) -> float:
        return price.seconds * TIE ** (bool(price.strategy.sizes) + ("cfg" in price.strategy.sizes))

    if fitting := [price for price in found if price.activation_bytes <= room]:
        return min(fitting, key=with_margins)
    return min(found, key=lambda price: price.activation_bytes)


def _priced(
    component: Component,
    strategies: Sequence[Strategy],
    workloads: Sequence[Workload],
    ranks: int,
    hardware: Hardware,
) -> Iterator[Price]:
    """Rank 0 has the largest shards."""
    holder = SimpleNamespace(module=component.module)
    holder.call_all = partial(_call_all, holder)
    for strategy in strategies:
        passes = {"module": resolve(strategy.passes)} if strategy.passes else {}
        seconds, activation_bytes = 0.0, 0
        with suppress(SimulationError, TypeError):
            for workload in workloads:
                calls = tuple((call.method, call.args, call.kwargs) for call in workload.calls)
                simulator = Simulator(holder, passes, ModelCall("call_all", calls, {}))
                cost = simulator.run(0, ranks if strategy.sizes else 1, dict(strategy.sizes) or None).ranks[0]
                seconds += workload.times * hardware.estimate([cost]).seconds
                peak = with_communicators(cost, hardware).peak_bytes - cost.weight_bytes
                activation_bytes = max(activation_bytes, peak)
            yield Price(strategy, seconds, activation_bytes)
