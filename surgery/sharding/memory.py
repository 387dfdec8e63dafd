"""What the views of one allocation share, and local shards that have not been written out."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from weakref import ref

import torch
from torch import Tensor

from surgery._torch.compiler import refuse_to_trace
from surgery.local.sweep import Sweep

_MOST_REFERENCES = 64
_numbers = count()


class Scope:
    """The stretch of a ``with`` block. What is allocated inside refers to it, and so keeps it alive.

    So a weak reference tells at once whether any such tensor has outlasted the block.
    """

    def __enter__(self) -> "Scope":
        self.number, self.outer, _thread.scope = next(_numbers), _thread.scope, self
        self.with_autograd: bool = torch.is_grad_enabled() or bool(self.outer and self.outer.with_autograd)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.scope = self.outer


class _Thread(threading.local):
    scope: Scope | None = None


_thread = _Thread()


class Memory:
    """One distributed allocation."""

    writes = 0
    #: Whether it belongs to a plain tensor, whose writes are not seen.
    borrowed = False
    #: Whether it is an input of the graph that the compiler is tracing.
    frozen = False
    #: Whether a compiled graph or a call has returned a view of it, which autograd takes for another tensor.
    unlinked = False
    #: Whether a graph has made a copy in place of a view of it, or it is that copy.
    is_copied = False
    #: The lazy shards that show it.
    readers: Sequence[ref["LazyShard"]] = ()
    #: Views of it that autograd has not seen being made. Each keeps its ``viewed`` tensor.
    aliases: Sequence[ref[Tensor]] = ()

    def __init__(self) -> None:
        self.scope = _thread.scope

    def is_newer_than(self, scope_number: int) -> bool:
        return self.scope is not None and self.scope.number >= scope_number

    def add_aliases(self, base: Tensor, views: Sequence[Tensor]) -> None:
        for view in views:
            vars(view)["viewed"] = base
        self.aliases = _extended(self.aliases, views)

    def write_out_readers(self) -> None:
        readers, self.readers = self.readers, ()
        for reader in readers:
            if (shard := reader()) is not None:
                shard.tensor()

    def prepare_write(self, with_autograd: bool = False) -> None:
        if self.frozen:
            refuse_to_trace("a graph can't write to a sharded tensor that it was given")
        if self.is_copied:
            raise RuntimeError(
                "a compiled graph has copied this sharded tensor where the model takes a view, so a write "
                "would not reach both: clone() it first, or compile without fullgraph=True"
            )
        if self.unlinked and with_autograd:
            raise RuntimeError(
                "a compiled graph or a model returned a view of this sharded tensor's memory, so autograd "
                "can't follow a write to it: clone() it first, or compile a larger part of the model"
            )
        self.write_out_readers()
        if self.aliases and (views := [view for alias in self.aliases if (view := alias()) is not None]):
            if with_autograd:
                raise RuntimeError(
                    "this sharded tensor has a view that was made under no_grad, so autograd can't follow a "
                    "write to it: clone() it first, or make the view with autograd on"
                )
            # So that a backward pass which has saved one of them notices.
            torch.autograd.graph.increment_version([*views, *(vars(view)["viewed"] for view in views)])


class LazyShard:
    """The ``parts`` of a lazy view, which lie in the memory of ``sources``. ``write`` gives it as a tensor.

    Writing it out involves no other rank, so the ranks need not do so at the same time. A sole part may
    be given as the sweep that computes it.
    """

    def __init__(
        self,
        parts: Sequence[Tensor] | Sweep,
        sources: Iterable[Memory],
        write: Callable[[Sequence[Tensor]], Tensor],
    ) -> None:
        #: Empty once it has been written out.
        self.given, self.sources = parts, tuple(sources)
        self._shard: Tensor | Callable[[Sequence[Tensor]], Tensor] = write
        self._inference = torch.is_inference_mode_enabled()
        for memory in self.sources:
            memory.readers = _extended(memory.readers, [self])

    @property
    def parts(self) -> Sequence[Tensor]:
        if isinstance(self.given, Sweep):
            self.given, self.sources = (self._as_when_made(self.given.run),), ()
        return self.given

    def tensor(self) -> Tensor:
        if not isinstance(self._shard, Tensor):
            self._shard, self.given, self.sources = self._as_when_made(self._shard, self.parts), (), ()
        return self._shard

    def _as_when_made(self, function: Callable[..., Tensor], *args: object) -> Tensor:
        if torch.is_grad_enabled() or self._inference != torch.is_inference_mode_enabled():
            with torch.inference_mode(self._inference), torch.no_grad():
                return function(*args)
        return function(*args)


def _extended(references: Sequence[ref], objects: Iterable[object]) -> list[ref]:
    """Those to dead objects are dropped from time to time."""
    if len(references) >= _MOST_REFERENCES:
        references = list({id(each): each for each in references if each() is not None}.values())
    return [*references, *map(ref, objects)]
