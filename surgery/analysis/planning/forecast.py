"""The result of ``plan``."""

from dataclasses import asdict
from typing import Any

from surgery.analysis.planning import rendering
from surgery.analysis.planning.comparison import Comparison
from surgery.analysis.planning.costs import Candidate, RankCost

_MODELLED = ("workspace_bytes", "communicator_bytes")
_OF_TRAINING = ("gradient_bytes", "optimizer_bytes", "saved_activation_bytes", "reused_bytes")
_OF_STAGES = ("stage", "bubble", "bubble_seconds")


class Forecast(Comparison):
    """Prints as tables in a terminal and in a notebook."""

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON has."""
        best = self.best
        return {
            "title": self.title,
            "hardware": self.hardware and asdict(self.hardware),
            "advice": self.advice,
            "warnings": self.warnings,
            "best": best and {"world_size": best.world_size, "mesh": best.mesh},
            "alone": self._entry(self.alone),
            "candidates": [self._entry(candidate) for candidate in self.candidates],
            "refused": dict(self.refused),
        }

    def __repr__(self) -> str:
        return rendering.as_text(self)

    def _repr_html_(self) -> str:
        return rendering.as_html(self)

    def _entry(self, candidate: Candidate) -> dict[str, Any]:
        modelled: dict[str, Any] = {name: candidate.most(name) for name in ("peak_bytes", *_MODELLED)}
        if estimate := candidate.estimate:
            modelled |= {
                **asdict(estimate),
                "seconds": estimate.seconds,
                "speed_up": self.speed_up(candidate),
            }
        modelled["bubble"] = [rank.bubble for rank in candidate.ranks]
        unused = _OF_TRAINING * (not self.is_training) + _OF_STAGES * (not candidate.has_stages)
        return {
            "world_size": candidate.world_size,
            "mesh": candidate.mesh,
            **({"replicas": candidate.replicas} if candidate.replicas > 1 else {}),
            "notes": list(candidate.notes),
            "counted": [_without(unused, _counted(rank)) for rank in candidate.ranks],
            "modelled": _without(unused, modelled),
        }


def _without(names: tuple[str, ...], figures: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in figures.items() if name not in names}


def _counted(rank: RankCost) -> dict[str, Any]:
    figures = _without((*_MODELLED, "exposed_seconds", "bubble", "bubble_seconds"), vars(rank))
    gathers = [{"module": path, "operation": op, "count": n} for (path, op), n in rank.gathers.most_common()]
    replicated = [x._asdict() | {"shape": list(x.shape), "remedy": x.remedy} for x in rank.replicated]
    return figures | {"gathers": gathers, "replicated": replicated}
