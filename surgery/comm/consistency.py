"""Making sure that the ranks are about to do the same thing, with the same values and random numbers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from surgery._device import default_generators
from surgery._scopes import setting
from surgery._torch import backward_id
from surgery._torch.transforms import refuse_torch_export, refuse_transforms
from surgery._tree import find
from surgery.comm.comparison import check_equal
from surgery.comm.functional import is_recording
from surgery.comm.generators import generator_classes, is_source, rng_mark
from surgery.comm.group import Group, Ranks
from surgery.comm.session import MethodCall, Session
from surgery.comm.world import has_peers, settings

__all__ = ["CALLERS", "Callers", "check_equal", "consistency_check", "finish_check", "one_thread", "rng_mark"]

T = TypeVar("T")

#: The attribute in which an object keeps a ``Callers`` for each of its methods that several passes spread.
CALLERS = "_surgery_callers"


class Callers(NamedTuple):
    """The ranks that call a method together, along the axes of all passes that take part in it."""

    ranks: Ranks
    #: Those among them that run the same branch of classifier-free guidance.
    branch: Ranks


class _OpenCheck(NamedTuple):
    ranks: frozenset[int]
    generators: Sequence[Any]
    has_model: bool

    def covers(self, group: Group, generators: Sequence[Any], owner: Any) -> bool:
        return (
            self.ranks.issuperset(group.ranks)
            and {*map(id, generators)} <= {*map(id, self.generators)}
            and (self.has_model or not isinstance(owner, nn.Module))
        )


_open: ContextVar[_OpenCheck | None] = ContextVar("consistency_check", default=None)


class Check:
    """What a call tells its consistency check."""

    def __init__(self, session: Session | None = None) -> None:
        self._session, self.is_postponed = session, False

    def returning(self, result: T) -> T:
        """Pass a result that may have a gradient through this, so that other threads keep clear of that."""
        if self._session is not None and torch.is_grad_enabled() and backward_id() == -1:
            self._session.watch(result)
        return result

    def postpone(self) -> None:
        """Some ranks return early, so none may wait at the end. Call ``finish_check`` as they meet."""
        self.is_postponed = True


@contextmanager
def consistency_check(
    name: str, inputs: tuple[Any, Any], group: Group, owner: Any, *, one_branch: bool = False
) -> Iterator[Check]:
    """Check that the ranks of ``group`` make the same call, and give them the same RNG state inside.

    The outermost check covers all the method's ``Callers``, so those inside it send nothing.

    Args:
        name: The dotted path of the method.
        inputs: Its positional and its keyword arguments.
        owner: The object that has the method. If it is a module, its weights and modes are compared.
        one_branch: Leave out the ranks that run other branches of guidance, which are not making this call.
    """
    refuse_transforms(name)
    if group.size > 1:
        refuse_torch_export(name)
    if (group.size == 1 and not one_branch) or not has_peers() or is_recording():
        yield Check()
        return
    outer = _open.get()
    found = list(find((Tensor, *generator_classes()), inputs))
    tensors = [x for x in found if isinstance(x, Tensor)]
    given = [x for x in found if is_source(x)]
    devices = dict.fromkeys(tensor.device for tensor in tensors)
    defaults = default_generators(devices)
    if outer is not None and outer.covers(group, [*defaults, *given], owner):
        yield Check()
        return

    settings().note_devices(devices)
    ranks = group.ranks if outer is not None else _callers(name, group, owner, one_branch)
    session = Session.of(ranks) if len(ranks) > 1 else None
    check = Check(session)
    opened = _OpenCheck(frozenset(ranks), [*defaults, *given], isinstance(owner, nn.Module))
    if session is None:
        with setting(_open, opened):
            yield check
        return
    with session.queue.admitted(name, owner) if outer is None else nullcontext():
        with session.begin(MethodCall(name, inputs, owner, tensors, given, defaults)), setting(_open, opened):
            try:
                yield check
            except BaseException:
                session.abandon()
                raise
        session.queue.is_kept = check.is_postponed
        if not check.is_postponed:
            session.finish()


def finish_check(name: str, group: Group, owner: Any) -> None:
    """End the check of a call that was postponed, if there is one. All of its ranks call this."""
    if group.size > 1 and has_peers():
        session = Session.of(_callers(name, group, owner, False))
        session.queue.is_kept = False
        session.finish()


def is_in_call() -> bool:
    """Whether this thread is inside a call of a module that is spread over several ranks."""
    return _open.get() is not None


def one_thread(name: str, group: Group, owner: Any) -> AbstractContextManager[None]:
    """Keep other threads' calls waiting, for work that begins before its consistency check or has none."""
    if group.size == 1 or not has_peers() or _open.get() is not None:
        return nullcontext()
    return Session.of(_callers(name, group, owner, False)).queue.admitted(name, owner)


def _callers(name: str, group: Group, owner: Any, one_branch: bool) -> Ranks:
    if (callers := getattr(owner, "__dict__", {}).get(CALLERS, {}).get(name.rpartition(".")[2])) is None:
        return group.ranks
    ranks: Ranks = callers.branch if one_branch else callers.ranks
    return ranks if set(ranks).issuperset(group.ranks) else group.ranks
