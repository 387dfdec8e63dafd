"""The ranks that export one call together."""

import json
from typing import Any

from torch import nn

from surgery.analysis.call import ModelCall
from surgery.comm.group import Ranks
from surgery.comm.host import Topic, gather_bytes
from surgery.comm.world import position
from surgery.exporting.recorder import Fault
from surgery.mesh.mesh import spanned
from surgery.rewrite import history, paths
from surgery.rewrite.edits import Wrap

# Along these axes the ranks run different parts of the model's Python, and tell each other what it did.
_ADVICE_BY_AXIS = {
    "tile": "Use patch_conv3d or vae_fast",
    "pipeline": "Use tensor_parallel or shard_weights",
    "cfg": "Stack the branches into one batch, and use data_parallel",
}


class Peers:
    """Those of the passes that take part in ``call``. It refuses the passes that have no graph.

    Attributes:
        modules: The outermost ones that the call may run.
    """

    def __init__(self, model: Any, call: ModelCall) -> None:
        target = call.target(model)
        owner = (
            target if isinstance(target, nn.Module) else paths.resolve(model, call.method.rpartition(".")[0])
        )
        self.modules = list(paths.modules_in(owner).values())
        inside = {id(owner), *(id(module) for root in self.modules for module in root.modules())}
        steps = [step for _, step in history.all_steps(model) if step.applied.axes and _reaches(step, inside)]
        self._groups: list[Ranks] = []
        for step in steps:
            _refuse_turns(step)
            axes = {axis for x in steps if x.mesh == step.mesh for axis in spanned(x.applied.axes)}
            ranks = tuple(sorted(next(part for part in step.mesh.partition(*axes) if position()[0] in part)))
            if len(ranks) > 1 and ranks not in self._groups:
                self._groups.append(ranks)

    @property
    def is_alone(self) -> bool:
        return not self._groups

    def agree(self, fault: Fault | None) -> Fault | None:
        """The fault of the first rank that has one. Every rank asks."""
        for ranks in self._groups:
            heard = map(json.loads, gather_bytes(Topic.TEXT, json.dumps(fault).encode(), ranks))
            fault = next((Fault(*each) for each in heard if each), None)
        return fault


def _reaches(step: history.Step, objects: set[int]) -> bool:
    edited = (edit.owner if isinstance(edit, Wrap) else getattr(edit, "module", None) for edit in step.edits)
    return id(step.model) in objects or not objects.isdisjoint(map(id, edited))


def _refuse_turns(step: history.Step) -> None:
    name = step.report.name
    if step.mesh.apart:
        raise ValueError(f"{name} runs on some of the job's ranks for all of them, so it has no graph")
    for axis in _ADVICE_BY_AXIS.keys() & set(step.applied.axes):
        if len(step.mesh.partition(axis)[0]) > 1:
            raise ValueError(
                f"{name} has each rank run another part of the model's Python code, so it has no graph. "
                f"{_ADVICE_BY_AXIS[axis]}"
            )
