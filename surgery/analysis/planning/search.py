"""Simulating the meshes of one world size, with no more runs than it takes to find the best."""

from collections.abc import Sequence
from dataclasses import replace

from surgery.analysis.planning.costs import Candidate, mesh_name
from surgery.analysis.planning.hardware import Hardware, with_communicators
from surgery.analysis.planning.meshes import Sizes
from surgery.analysis.planning.simulate import SimulationError, Simulator

_ALL_RANKS_UP_TO = 4


class Search:
    """Collects ``candidates``, and the ``failures`` of other meshes by name."""

    def __init__(self, simulator: Simulator, hardware: Hardware | None) -> None:
        self.simulator, self.hardware = simulator, hardware
        self.alone = self._extended(Candidate(1, None), [0])
        self.candidates: list[Candidate] = []
        self.failures: dict[str, Exception] = {}

    def add(self, size: int, meshes: Sequence[Sizes | None], ranks: Sequence[int] | None) -> None:
        """Simulate ``ranks`` of each mesh, or else a sample.

        The first ranks get the larger shards and the dearest tiles, the second has two neighbours, and
        the last gets what is left over. More ranks can only make a mesh look worse, so a mesh that is
        behind on its second rank is left at that. So is a pipeline, where a rank brings all other stages.
        """
        if size == 1 and list(meshes) == [None]:
            self.candidates.append(self.alone)
            return
        if ranks is None and size <= _ALL_RANKS_UP_TO:
            ranks = range(size)
        first, others = ([1], [0, size - 1]) if self.hardware else ([0], [1, size - 1])
        found = [done for mesh in meshes for done in self._attempt(Candidate(size, mesh), ranks or first)]
        while not ranks and (sampled := self._next_to_extend(found)):
            at = found.index(sampled)
            found[at : at + 1] = self._attempt(sampled, others)
        self.candidates += found

    def _next_to_extend(self, found: Sequence[Candidate]) -> Candidate | None:
        """Without hardware no mesh is behind."""
        leaders = sorted(found, key=Candidate.preference)[: 1 if self.hardware else None]
        return next((candidate for candidate in leaders if len(candidate.ranks) == 1), None)

    def _attempt(self, candidate: Candidate, ranks: Sequence[int]) -> list[Candidate]:
        try:
            return [self._extended(candidate, ranks)]
        except (ValueError, SimulationError) as error:
            self.failures[mesh_name(candidate.world_size, candidate.mesh)] = error
            return []

    def _extended(self, candidate: Candidate, ranks: Sequence[int]) -> Candidate:
        known = {cost.rank: cost for cost in candidate.ranks}
        for rank in (rank for rank in ranks if rank not in known):
            new = self.simulator.run(rank, candidate.world_size, candidate.mesh)
            candidate = new if all(rank < other for other in known) else candidate  # the first rank's notes
            known.update((cost.rank, with_communicators(cost, self.hardware)) for cost in new.ranks)
        costs = tuple(known[rank] for rank in sorted(known))
        estimate = self.hardware.estimate(costs) if self.hardware else None
        return replace(candidate, ranks=costs, estimate=estimate)
