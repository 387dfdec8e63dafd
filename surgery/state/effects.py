"""What a call returned and changed, in a form that can be played back without running it, on any rank."""

import importlib
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from surgery._snapshot import Snapshot, describe, follow
from surgery.comm.objects import Message, pack, unpack
from surgery.state.watch import HOOKS, OPTIONAL, Changes, node_changes

_PATH, _CLASS, _MODULE, _OTHER = range(4)


class Diverged(RuntimeError):
    """The effects don't fit the state that they are played on."""


class Effects(NamedTuple):
    """A pickle with holes for the tensors that the call made. Older objects are named by their paths.

    Two calls that differ only in those tensors' values have equal effects.
    """

    data: bytes
    holes: tuple[Hashable, ...]
    #: Those that were defined in a function. They need no pickling while the effects stay in this process.
    classes: tuple[type, ...]

    @staticmethod
    def capture(
        before: Snapshot,
        result: Any,
        changes: Changes | None = None,
        *,
        is_new: Callable[[Any], bool] = lambda _: False,
        refer: Callable[[Any], Any] = lambda _: None,
    ) -> tuple["Effects", list[Tensor]]:
        """The effects of the call that has run since ``before``, and the tensors for the holes.

        Args:
            changes: By default, those to the contents of nodes.
            is_new: Picks objects that were there before, but are to be recorded like new ones.
            refer: May give a token for a new object, to record in its place.

        Raises:
            TypeError: If something new can't be pickled.
        """
        classes: dict[type, int] = {}

        def token_for(value: Any) -> Any:
            if isinstance(value, ModuleType):
                return _MODULE, value.__name__
            if isinstance(value, type) and "<locals>" in value.__qualname__ and id(value) not in before.paths:
                return _CLASS, classes.setdefault(value, len(classes))
            if id(value) in before.paths and not isinstance(value, tuple) and not is_new(value):
                return _PATH, before.paths[id(value)]
            return None if (token := refer(value)) is None else (_OTHER, token)

        message = pack((result, Changes(node_changes(before)) if changes is None else changes), token_for)
        return Effects(message.data, tuple(map(describe, message.tensors)), tuple(classes)), [
            *message.tensors
        ]

    def play(
        self,
        root: Any,
        tensors: Sequence[Tensor] = (),
        *,
        resolve: Callable[[Any], Any] = lambda token: token,
        write: Callable[[Tensor, Tensor], object] = Tensor.copy_,
    ) -> Any:
        """Make the same changes under ``root``, and return the result, with ``tensors`` in the holes."""

        def object_for(token: Any) -> Any:
            kind, key = token
            if kind == _PATH:
                return _at(root, key)
            if kind == _MODULE:
                return importlib.import_module(key)
            return self.classes[key] if kind == _CLASS else resolve(key)

        result, changes = unpack(Message(self.data, tensors), object_for)
        changes.apply(write)
        return result


def _at(root: Any, path: tuple[Any, ...]) -> Any:
    try:
        return follow(root, path)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        if path[0] in (HOOKS, OPTIONAL):
            return None
        names = ".".join(str(key[0] if isinstance(key, tuple) else key) for key in path[1:])
        raise Diverged(
            f"the model's state is not as the recorded call found it: it has no {names}"
        ) from error
