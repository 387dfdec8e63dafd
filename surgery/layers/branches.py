"""One call of a denoiser, as a branch of guidance: what it did besides giving a result."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from surgery._rng import generators_of
from surgery._torch import MEMBER_ATTRIBUTES, base_of, storage_id
from surgery._tree import Attribute, find
from surgery.comm.consistency import rng_mark
from surgery.sharding.region import regions
from surgery.state.reach import callers_variables, within_reach
from surgery.state.traps import is_container, trappable, trappable_objects
from surgery.state.updates import Update, name_of
from surgery.state.watch import Watch

CHANGED = "it changed the model, its arguments, or what its functions and hooks refer to"
_TABLES = frozenset(map(Attribute, MEMBER_ATTRIBUTES))


@dataclass
class Branch:
    """A call with autograd off, which can be made again later in the same modes."""

    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device_type: str
    #: Equal for calls whose results have the same shapes.
    kind: Hashable
    #: How many calls in a row have had the same latents before it.
    place: int
    _modes: tuple[bool, torch.dtype | None] = field(init=False)
    _context: Context = field(init=False, default_factory=copy_context)

    def __post_init__(self) -> None:
        casts = torch.is_autocast_enabled(self.device_type)
        dtype = torch.get_autocast_dtype(self.device_type) if casts else None
        self._modes = torch.is_inference_mode_enabled(), dtype

    @property
    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.args, self.kwargs

    def again(self, call: Callable[["Branch"], Any]) -> Any:
        """``call(self)``, in the modes in which the call was first made."""
        inference, dtype = self._modes
        autocast = torch.autocast(self.device_type, dtype, enabled=dtype is not None)
        with torch.inference_mode(inference), torch.no_grad(), autocast, regions({}):
            return self._context.run(call, self)

    def count_writes(self) -> None:
        """Replace inference tensors by copies that count writes. Comparing values waits for the device."""
        given = (*self.args, *self.kwargs.values())
        found = {id(x): x for x in given if type(x) is Tensor and x.is_inference()}
        with torch.inference_mode(False):
            copies = {key: x.clone() for key, x in found.items()}
        self.args = tuple(copies.get(id(x), x) for x in self.args)
        self.kwargs = {name: copies.get(id(x), x) for name, x in self.kwargs.items()}


class Traces:
    """Finds what a call does that no other rank can take over. Make one just before the call."""

    def __init__(self, before: Watch, branch: Branch) -> None:
        self._before, self._generators = before, generators_of(branch.inputs)
        self._inputs = set(map(id, find(Tensor, branch.inputs)))
        self._mark = rng_mark(self._generators)
        before.count_writes()
        before.copy_inference_tensors()

    def can_be_undone(self, written: Sequence[Tensor]) -> bool:
        """Whether the caller, who goes on meanwhile, has missed nothing."""
        are_plain = all(type(x) in (Tensor, nn.Parameter) and id(x) not in self._inputs for x in written)
        return are_plain and not self._has_drawn()

    def _has_drawn(self) -> bool:
        return bool(self._before.rng.changes()) or self._mark != rng_mark(self._generators)

    def first(self, updates: Sequence[Update], written: Sequence[Tensor]) -> str | None:
        """Given the call's ``updates``, and the tensors that it has modified in place."""
        before = self._before
        if modified := [*self._not_for_one_rank(written), *before.refilled()]:
            return f"{CHANGED}: {name_of(before.paths[id(modified[0])])}, in place"
        portable = set(map(id, self.portable(updates)))
        if other := next((update for update in updates if id(update) not in portable), None):
            return f"{CHANGED}: {name_of((*before.paths[id(other.node)], other.key))}"
        if before.iterators:
            return f"it can reach a {type(before.iterators[0]).__name__}, whose state can't be compared"
        return "it drew random numbers" if self._has_drawn() else None

    def aliased(self, updates: Sequence[Update]) -> str | None:
        """Says so if the caller could read a container that the call has changed, and no trap would tell."""
        paths, changed = self._before.paths, {id(x.node) for x in updates if is_container(x.node)}
        if not changed:
            return None
        exposed = within_reach(callers_variables(paths), paths, {*trappable_objects(self._before), *changed})
        names = sorted(name_of(paths[key]) for key in changed & exposed)
        return f"it changes {names[0]}, to which the caller has a reference of its own" if names else None

    def portable(self, updates: Sequence[Update]) -> list[Update]:
        """Those that other ranks can take over: traps can see their nodes, and they leave the weights."""
        nodes = trappable(list({id(update.node): update.node for update in updates}.values()), self._before)
        paths = {id(node): self._before.paths[id(node)] for node in nodes}
        wanted = {key for key, path in paths.items() if path[0] != "inputs" and path[-1] not in _TABLES}
        return [update for update in updates if id(update.node) in wanted]

    def _not_for_one_rank(self, written: Sequence[Tensor]) -> Iterator[Tensor]:
        """One rank may keep a tensor that is no input, weight or buffer, and has its memory to itself."""
        plain = [x for x in written if type(x) is Tensor and x.layout is torch.strided]
        users = Counter(map(storage_id, plain))
        alone = {id(x) for x in plain if base_of(x) is x and users[storage_id(x)] == 1} - self._inputs
        return (
            x for x in written if id(x) not in alone or not _TABLES.isdisjoint(self._before.paths[id(x)][-2:])
        )
