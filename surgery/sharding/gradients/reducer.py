"""What sums the gradients of one model, and its work in one backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from surgery._torch import after_backward, without_torch_function
from surgery._torch.backward import fills_all_leaves, gradient_hooks, is_unshared
from surgery._torch.bulk import distinct, modules_in, parameters_of
from surgery._torch.compiler import uncompiled
from surgery.comm.group import Group
from surgery.comm.lockstep import Agenda, Order, meet
from surgery.sharding.blocks import Blocks, Gathers
from surgery.sharding.context import Context
from surgery.sharding.gradients.assignment import Assignment, Groups, Options, assign, key_of
from surgery.sharding.gradients.origins import Entry, collectors
from surgery.sharding.gradients.replicas import Replicas
from surgery.sharding.gradients.sums import Bucket, Sum, innermost, pending_in
from surgery.sharding.subclass import PartialTensor, layouts_of
from surgery.sharding.tensor import full_tensor
from surgery.sharding.weights import shard_like

_grad = attrgetter("grad")
# What holds for all ranks if one says so.
_HAS_HOOKS, _MAY_BE_LATE = 1, 2


@dataclass(eq=False)
class Reducer:
    """What lasts from one backward pass to the next.

    Attributes:
        stage: For a pipeline, the reducer of the stand-ins that collect the gradients of its micro-batches.
        skips: How many ``no_sync`` contexts are open.
        orders: The steps of the latest pass that summed, and of the latest that did not.
    """

    model: nn.Module
    groups: Groups
    options: Options
    replicas: Replicas | None = None
    blocks: Blocks | None = None
    stage: "Reducer | None" = None
    is_in_stage: bool = False
    skips: int = 0
    context: Context = field(default_factory=lambda: Context(gathers=None))
    assignment: Assignment | None = None
    orders: dict[bool, Order] = field(default_factory=dict)
    _latest: "ref[Reduction] | None" = None

    @uncompiled
    def begin(self) -> None:
        """Take part in the running backward pass, from now on."""
        if self.is_in_stage:
            if self.stage:
                self.stage.begin()
            return
        if (latest := self._latest() if self._latest else None) is None or not latest.is_running():
            with without_torch_function():
                self._latest = ref(Reduction(self, syncs=not self.skips))

    @contextmanager
    def skipping(self) -> Iterator[None]:
        self.skips += 1
        try:
            yield
        finally:
            self.skips -= 1

    @contextmanager
    def in_stage(self) -> Iterator[None]:
        """Inside, the model has stand-ins for weights. Their gradients are summed once, at the end."""
        self.is_in_stage, stage = True, self.stage
        try:
            with stage.skipping() if stage else nullcontext():
                yield
            if stage and stage._latest:
                with torch.enable_grad():  # an empty backward pass
                    (root := torch.zeros((), device="cpu", requires_grad=True)).register_hook(stage.enter)
                    root.backward()
                stage._latest = None
        finally:
            self.is_in_stage = False

    def enter(self, _: Any) -> None:
        """``begin``, as a hook."""
        self.begin()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "assignment": None, "skips": 0, "_latest": None}


class Reduction:
    """One backward pass. Only autograd refers to it, so it is gone if that pass raises.

    If a weight has a hook on any rank, or the pass is no plain ``backward()``, no sum waits: each gradient is
    complete by the time that anything can see it.
    """

    def __init__(self, reducer: Reducer, syncs: bool) -> None:
        self.reducer, self.syncs, self.replicas = reducer, syncs, reducer.replicas
        peers = self.replicas.group.ranks if self.replicas else reducer.groups.whole.ranks[:1]
        self.agenda = Agenda.join(reducer.orders.setdefault(syncs, []), peers)
        self._find_weights()
        self._fills_weights = fills_all_leaves() and not torch.is_grad_enabled()
        flags = self._agree()
        self.waits = self._fills_weights and not flags & _HAS_HOOKS and reducer.options.bucket_bytes > 0

        #: The weights to which autograd will bring a term.
        self._expected: set[int] = set()
        #: What other replicas have sent for weights that have no term here.
        self._spare: dict[int, Sum] = {}
        #: Those whose ``.grad`` may be a pending sum.
        self._open = set(compress(count(), map(isinstance, map(_grad, self.weights), repeat(PartialTensor))))
        self._missing = [(self.assignment.used or {*bucket}).intersection(bucket) for bucket in self.buckets]
        #: Each with its node, which a backward pass within this one would otherwise make anew.
        self._hooks: dict[int, tuple[Node, RemovableHandle]] = {}
        self._started: list[Bucket] = []
        #: Of the buckets of fully sharded weights, the one that is filling and the one that is on its way.
        self._filling: int | None = None
        self._scattering: Bucket | None = None

        after_backward(ending := partial(self._end))
        self._ending: ref[Any] | None = ref(ending)
        self._number = self.agenda.admit(self)
        is_running = self._weakly(Reduction.is_running)
        self.gathers = reducer.blocks and Gathers(reducer.blocks, self.agenda, is_running)
        collectors[id(self)] = self
        if self.replicas:
            self._watch_all(bool(flags & _MAY_BE_LATE))

    def is_running(self) -> bool:
        return self._ending is not None and self._ending() is not None

    def takes(self, weight: Tensor, group: Group) -> bool:
        """Whether a sum over ``group`` for this weight can be left to it."""
        index = self.indices.get(id(weight)) if self.waits and self.is_running() else None
        return index is not None and self.members[index].ranks.issuperset(group.ranks)

    def _watch(self, index: int) -> None:
        """Be told when autograd is about to accumulate the gradient of a weight."""
        if index not in self._hooks:
            with without_torch_function():
                node = get_gradient_edge(self.weights[index]).node
            self._hooks[index] = node, node.register_prehook(self._weakly(Reduction._arrive, index))

    def _watch_all(self, is_late: bool) -> None:
        """A weight with no hook may have got its gradient already. Any from before is its own mean."""
        for index, (weight, member) in enumerate(zip(self.weights, self.members)):
            self._watch(index)
            if is_late and not (member.scatters or index in self._open) and weight.grad is not None:
                grad, weight.grad = weight.grad, None
                _check_dense(grad, member.name)
                self.add(weight, grad, 1)

    def add(self, weight: Tensor, term: Tensor, scale: int) -> None:
        """Take a term that autograd will not carry to the weight."""
        self._watch(index := self.indices[id(weight)])
        with without_torch_function():
            is_safe = is_unshared(term) and (self.syncs or self.members[index].scatters)
            term = full_tensor(term) if self.members[index].scatters else innermost(shard_like(term, weight))
            (pending := self._shown(index)).add_term(term, scale)
            if not is_safe:  # a hook, or the user after this pass, may write to it
                pending.own_term()

    def expect(self, weight: Tensor) -> None:
        """What autograd brings the weight will be a term."""
        self._watch(index := self.indices[id(weight)])
        self._expected.add(index)

    def expects(self, weight: Tensor) -> bool:
        return self.replicas is not None or self.indices[id(weight)] in self._expected

    def _find_weights(self) -> None:
        reducer, modules = self.reducer, modules_in([self.reducer.model])
        trained = list(filter(attrgetter("requires_grad"), distinct(parameters_of(modules)).values()))
        for other in () if self.replicas else list(collectors.values()):  # models may share weights
            trained = [x for x in trained if id(x) not in other.indices] if other.is_running() else trained
        if reducer.assignment is None or reducer.assignment.key != key_of(trained):
            reducer.assignment = assign(
                reducer.model, trained, reducer.groups, reducer.options, reducer.blocks
            )
        if self.replicas and reducer.assignment.others:
            raise RuntimeError(
                f"{reducer.assignment.others[0]} is of another library's tensor class, so its gradient can't "
                "be averaged over the replicas. Freeze it, or leave the replicas to that library."
            )
        self.assignment = reducer.assignment
        self.members, self.buckets = reducer.assignment.members, reducer.assignment.buckets
        self.weights = [trained[member.position] for member in self.members]
        self.indices = dict(zip(map(id, self.weights), range(len(trained))))
        self._buffers = self.replicas.buffers(modules) if self.replicas and self.syncs else []

    def _agree(self) -> int:
        """Make sure that the ranks begin the same pass. It returns their flags."""
        hooks, replicas = list(gradient_hooks(self.weights)), self.replicas
        own = sum(type(x) is Entry and x.model() is self.reducer.model for x in hooks)
        flags = _HAS_HOOKS * (len(hooks) > own) | _MAY_BE_LATE * bool(replicas and not replicas.has_all_hooks)
        doing = "going backward" if self._fills_weights else "computing chosen gradients"
        doing += " under no_sync" * (not self.syncs) + f" for {self.assignment.summary}"
        flags = meet(self.reducer.groups.whole.ranks, doing, flags)
        if replicas:
            replicas.has_all_hooks = False
            replicas.compare()
        return flags

    def _weakly(self, method: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        return partial(_call_if_alive, ref(self), method, *args)

    def _arrive(self, index: int, grads: tuple[Tensor | None]) -> tuple[Tensor | None] | None:
        """The hook before a gradient is accumulated. All uses of the weight have been gone through."""
        (grad,), weight = grads, self.weights[index]
        if not self.is_running():
            return None
        with without_torch_function():
            if grad is not None and not self.waits:
                self._fills_weights = True
                return (self._mean(index, grad),)
            if grad is not None and (self.expects(weight) or pending_in(weight.grad) is not None):
                self._take(index, grad)
                grads = (None,)
            self._count(index)
        return grads

    def _take(self, index: int, grad: Tensor) -> None:
        weight, member = self.weights[index], self.members[index]
        _check_dense(grad, member.name)
        if member.scatters:  # it has come through collectives of its own
            self._shown(index).add_total(shard_like(grad, weight).clone())
        elif index in self._expected and not set(layouts_of(grad)).issubset(layouts_of(weight)):
            raise RuntimeError(
                f"an autograd.Function has given {member.name} a sharded gradient, beside one that is still "
                "to be summed. Apply ('reduce_gradients', {'bucket_mb': 0}), so that no sum waits."
            )
        else:
            self.add(weight, grad, 1)

    def _mean(self, index: int, grad: Tensor) -> Tensor:
        """Over the replicas, at once."""
        if self.members[index].scatters:
            return grad
        _check_dense(grad, self.members[index].name)
        with torch.no_grad():
            (pending := self._new_sum(index)).add_term(innermost(shard_like(grad, self.weights[index])), 1)
        return pending()

    def _count(self, index: int) -> None:
        """Start the weight's bucket if it is full."""
        number = self.members[index].bucket
        was_missing = index in self._missing[number]
        self._missing[number].discard(index)
        if self.members[index].scatters:  # whole gradients must not pile up behind a weight that is unused
            if self._filling is not None and self._filling != number:
                self._ask(self._filling)
            self._filling = number
        if was_missing and not self._missing[number]:
            self._ask(number)

    def _ask(self, number: int) -> None:
        if self._is_due(number) and any(self._terms(number)):
            self.agenda.ask((self._number, number))

    def _is_due(self, number: int) -> bool:
        """Fully sharded weights can't skip the sum: their terms would take the room that the shards save."""
        return number < len(self.buckets) and (self.syncs or self.members[self.buckets[number][0]].scatters)

    def _terms(self, number: int) -> Iterator[Sum]:
        sums = map(self._pending, filter(self._open.__contains__, self.buckets[number]))
        return (each for each in sums if each is not None and each.term is not None)

    def perform(self, number: int, is_own: bool, /) -> None:
        """Start a bucket."""
        if not self._is_due(number):
            return
        # Another replica may have a term where this one has none.
        sums = list(map(self._any_sum, self.buckets[number]) if self.replicas else self._terms(number))
        scatters = self.members[self.buckets[number][0]].scatters
        with torch.no_grad(), without_torch_function():
            if scatters and self._scattering:
                self._scattering.finish()
            self._started.append(Bucket(sums))
        self._scattering = self._started[-1] if scatters else self._scattering

    def _pending(self, index: int) -> Sum | None:
        """The sum in the weight's ``.grad``, if it is this reducer's."""
        with without_torch_function():
            found = pending_in(self.weights[index].grad)
        return found if found is not None and found.group is self.members[index].group else None

    def _any_sum(self, index: int) -> Sum:
        found = self._pending(index) or self._spare.get(index)
        return found or self._spare.setdefault(index, self._new_sum(index))

    def _shown(self, index: int) -> Sum:
        """The sum in the weight's ``.grad``. If there is none, a new one takes over what is there."""
        if (pending := self._pending(index)) is None:
            weight, pending = self.weights[index], self._spare.pop(index, None) or self._new_sum(index)
            if (grad := weight.grad) is not None:
                grad = grad.total if type(grad) is PartialTensor and grad.source else grad
                pending.total = grad if pending.total is None else grad.add_(pending.total)
            weight.grad = pending.tensor(self.reducer.context)
            self._open.add(index)
        return pending

    def _new_sum(self, index: int) -> Sum:
        member = self.members[index]
        return Sum(self.weights[index], member.name, member.group, member.dtype)

    @uncompiled
    def _end(self) -> None:
        for _, hook in self._hooks.values():
            hook.remove()
        with torch.no_grad(), without_torch_function():
            for number in range(len(self.buckets)):
                self._ask(number)
            used = self.agenda.finish(sum(1 << at for at in self._open if self._pending(at) is not None))
            self._ending = None
            if self.gathers:
                self.gathers.close()
            for bucket in self._started:
                bucket.finish()
            for index in [at for at in range(len(self.weights)) if used >> at & 1] if self.replicas else ():
                self._shown(index)
            self.assignment.used |= self._open
            for index in self._open:
                if self._is_due(self.members[index].bucket):
                    self._settle(self.weights[index])
            if self.replicas and self._buffers and self._fills_weights:
                self.replicas.share_buffers(self._buffers)

    def _settle(self, weight: Tensor) -> None:
        """Leave an ordinary ``.grad``."""
        grad: Any = weight.grad
        if (pending := pending_in(grad)) is not None and pending.term is None and not pending.buckets:
            grad.total = pending.total
        if type(grad) is PartialTensor and grad.source and pending_in(grad) is None:
            weight.grad = grad.total


def _call_if_alive(reduction: "ref[Reduction]", method: Callable[..., Any], *args: Any) -> Any:
    return None if (alive := reduction()) is None else method(alive, *args)


def _check_dense(grad: Tensor, name: str) -> None:
    if grad.layout is not torch.strided:
        raise RuntimeError(f"the gradient of {name} is sparse, and can't be averaged: set sparse=False")
