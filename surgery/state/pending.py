"""Tensors whose values another rank is still computing, or keeps. Using one makes all ranks share it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, cast

from torch import Tensor

from surgery._scopes import setting
from surgery._torch import become
from surgery._tree import map_operands
from surgery.comm.failure import Declined
from surgery.comm.group import Group
from surgery.comm.host import gather_text
from surgery.comm.objects import Form, Message, broadcast_tree
from surgery.comm.session import first_message_of
from surgery.state.placeholder import Placeholder

#: A result without its tensors' values.
Outline = tuple[bytes, tuple[Form, ...]]

#: While a rank works alone: the other ranks' tensors that it has tried to use.
_missed: ContextVar[list["Kept"] | None] = ContextVar("missed_tensors", default=None)


def outline_of(message: Message) -> Outline:
    return message.data, tuple(map(Form.of, message.tensors))


class Pending(Placeholder):
    """Part of a result that may still be computed elsewhere. Its first use calls ``wait``."""

    wait: Callable[[], None]

    @staticmethod
    def of(form: Form, wait: Callable[[], None]) -> "Pending":
        return Pending.like(form.empty("meta"), form.device, wait=wait)

    @classmethod
    def operate(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_operands(arrived, args, kwargs)
        return func(*args, **kwargs)

    def arrive(self) -> None:
        self.wait()

    def fill(self, value: Tensor) -> None:
        self.value = value
        with suppress(RuntimeError):  # while it is in use, it goes on standing for its value
            become(self, value.detach())


class Kept(Pending):
    """A tensor in a model's state that only the member ``owner`` of ``group`` holds.

    The owner has this placeholder too, so that a use in code that all ranks run is a broadcast.
    ``wait`` ends whatever the ranks are doing apart.
    """

    group: Group
    owner: int
    #: The same on all ranks.
    number: int
    held: Tensor | None

    def arrive(self) -> None:
        if (missed := _missed.get()) is not None:
            missed.append(self)
            raise Declined("this tensor is kept by the ranks of another branch of cfg_parallel")
        self.wait()
        if is_waiting(self):
            with first_message_of("for a tensor that one branch of cfg_parallel keeps", self.group.ranks):
                gather_text("", self.group)
            self.share()

    def share(self) -> None:
        self.fill(broadcast_tree(self.held, self.owner, self.group))


def is_waiting(tensor: Tensor) -> bool:
    return isinstance(tensor, Pending) and tensor.value is None


def arrived(tensor: Tensor) -> Tensor:
    if is_waiting(tensor):
        tensor.arrive()  # type: ignore[attr-defined]
    if not isinstance(tensor, Pending):
        return tensor
    if tensor.value is None:
        raise RuntimeError("this tensor has no values, because the call that was to give them failed")
    return tensor.value


def kept_among(tensors: Sequence[Tensor]) -> list[Kept]:
    """Those that have not been shared, in the same order on all ranks."""
    found: Iterator[Any] = compress(tensors, map(isinstance, tensors, repeat(Kept)))
    return sorted(filter(is_waiting, found), key=attrgetter("number"))


def share_all(kept: Sequence[Kept]) -> None:
    for tensor in filter(is_waiting, kept):
        tensor.share()


@contextmanager
def holding(kept: list[Kept]) -> Iterator[list[Kept]]:
    """Inside, those of ``kept`` that this rank holds are plain tensors, and to use the others raises.

    It yields a list of the tensors that have to be shared before the ranks can go on: the others' that were
    used, and those that stay plain because a view of them is alive. For these ``kept`` gets a new entry.
    """
    swapped = {}
    for index, tensor in enumerate(kept):
        if tensor.held is not None:
            with suppress(RuntimeError):
                become(tensor, other := tensor.held.detach())
                swapped[index] = other
    try:
        with setting(_missed, missed := list[Kept]()):
            yield missed
    finally:
        for index, other in swapped.items():
            try:
                become(kept[index], other)
            except RuntimeError:
                kept[index] = cast(Kept, other)
                missed.append(kept[index])
