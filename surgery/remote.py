"""A module that some of the job's ranks run for all of them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from surgery._scopes import setting
from surgery._torch.compiler import uncompiled
from surgery._tree import find
from surgery.comm.consistency import Check, consistency_check, finish_check
from surgery.comm.failure import failing_together
from surgery.comm.group import Group, Ranks
from surgery.comm.objects import Link, Message, broadcast_message, broadcast_tree, pack, unpack
from surgery.comm.redistribute import tracks_grad
from surgery.mesh.mesh import Mesh
from surgery.passes._boundaries import entry_points
from surgery.registry.base import Pass
from surgery.rewrite import history
from surgery.rewrite.edits import Wrap, wrapper_of
from surgery.rewrite.paths import join, resolve_method
from surgery.rewrite.plan import Plan
from surgery.state.effects import Effects
from surgery.state.pending import Outline, Pending, outline_of
from surgery.state.watch import Watch, root_of

_running_on: ContextVar[Ranks | None] = ContextVar("running_on", default=None)


@dataclass(eq=False)
class RunOn:
    """A wrapper for the method ``name`` of ``model``. Only ``ranks`` call it; the others get the result.

    A result that ``cfg_parallel`` leaves pending stays so on every rank, or its branches could not overlap.
    """

    #: Outside the wrappers of all passes, which the other ranks don't have.
    wrap_priority: ClassVar[int] = 3

    ranks: Ranks
    name: str
    model: nn.Module
    world: Group
    #: The pending tensors that were handed out, and on ``ranks`` those that they stand for.
    _promised: list[Pending] = field(default_factory=list)
    _awaited: list[Tensor] = field(default_factory=list)

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (outer := _running_on.get()) == self.ranks:
            return method(*args, **kwargs)
        if outer is not None:
            raise RuntimeError(
                f"{self.name} runs on ranks {list(self.ranks)}, so a module that runs on {list(outer)} can't "
                "call it. With separate_vae, apply the passes to modules that don't contain each other."
            )
        for pending in find(Pending, (args, kwargs)):
            pending.detach()  # any use waits for it, and all ranks have to take part in that
        # A handshake would wait for the branch that is still running.
        with (
            nullcontext(Check())
            if self._promised
            else consistency_check(self.name, (args, kwargs), self.world, None)
        ) as check:
            tensors = chain(self.model.parameters(), find(Tensor, (args, kwargs)))
            if torch.is_grad_enabled() and tracks_grad(*tensors):
                raise RuntimeError(
                    f"no gradient passes to ranks that are set apart: call {self.name} under torch.no_grad()"
                )
            result = self._run(partial(method, *args, **kwargs), (args, kwargs))
            if self._promised:
                check.postpone()
            return result

    def finish(self) -> None:
        """Give the pending tensors their values."""
        promised, awaited, self._promised, self._awaited = self._promised, self._awaited, [], []
        if not promised:
            return
        with failing_together(self.world):
            values = [tensor.detach() for tensor in awaited]
        finish_check(self.name, self.world, None)
        for pending, value in zip(promised, broadcast_tree(values, self.ranks[0], self.world)):
            pending.fill(value)

    def _run(self, call: Callable[[], Any], inputs: Any) -> Any:
        inside, result, error = self.world.rank in self.ranks, None, None
        before = Watch(root_of(None, inputs), code=False)
        try:
            with setting(_running_on, self.ranks):
                result = call() if inside else None
        except Exception as raised:
            error = raised
            before.rng.restore()  # the other ranks have drawn nothing
        if outline := self._outline_if_pending(result):
            data, forms = outline
            promised = [Pending.of(form, self.finish) for form in forms]
            self._promised += promised
            return unpack(Message(data, promised))

        with failing_together(self.world):
            if error is not None:
                raise error
            changes = before.all_changes(before.written())
            recorded = Effects.capture(before, result, changes) if inside else None
            message = pack(recorded)
        self.finish()
        message = broadcast_message(message, self.ranks[0], self.world)
        if not inside:
            effects, tensors = unpack(message)
            return effects.play(before.root, tensors)
        return result

    def _outline_if_pending(self, result: Any) -> Outline | None:
        """The first of ``ranks`` tells those outside, so that the rest of ``ranks`` wait for nobody."""
        link, outline = Link(self.world), None
        if self.world.rank not in self.ranks:
            outline = unpack(link.receive(self.ranks[0]))
        elif any(pending.value is None for pending in find(Pending, result)):
            outline = outline_of(message := pack(result))
            self._awaited += message.tensors
        if self.world.rank == self.ranks[0]:
            for other in sorted({*self.world.ranks} - {*self.ranks}):
                link.send(pack(outline), other)
            link.flush()
        return outline


def apply_apart(
    model: nn.Module,
    passes: Sequence[Pass],
    mesh: Mesh,
    apply: Callable[[Pass], history.Step],
    log: list[history.Step],
) -> None:
    """Have the ranks of ``mesh`` call ``apply`` for each pass, and the others turn to them from now on.

    Every rank gets the same history. Each step goes into ``log`` as soon as there is something to revert.
    """
    world, start = Group.world(), len(log)
    with failing_together(world):
        if world.rank in mesh.ranks:
            for instance in passes:
                log.append(apply(instance))
    outcome = [step.report for step in log[start:]], _methods(model, log[start:])
    reports, methods = broadcast_tree(outcome, mesh.ranks[0], world)
    if world.rank not in mesh.ranks:
        for instance, report in zip(passes, reports):
            plan = Plan(model, report.name, mesh, include=None, exclude=None, strict=False, earlier=())
            plan.report = report
            log.append(history.commit(plan, instance))
    for path in methods:
        owner, name = resolve_method(model, path)
        if not wrapper_of(getattr(owner, name), RunOn):
            edit = Wrap(owner, name, RunOn(mesh.ranks, f"{type(model).__name__}.{path}", model, world))
            edit.apply()
            log[-1].edits.append(edit)


def _methods(model: nn.Module, steps: Sequence[history.Step]) -> list[str]:
    """The usual entry points, and any other method of the model or its children that a pass has wrapped."""
    paths = {id(module): path for path, module in [("", model), *model.named_children()]}
    wrapped = [
        join(paths[id(edit.owner)], edit.__name__)
        for step in steps
        for edit in step.edits
        if isinstance(edit, Wrap) and id(edit.owner) in paths and edit.__name__ != "extra_repr"
    ]
    return list(dict.fromkeys([*entry_points({"": model}), *wrapped]))
