"""What a call returned and changed, in a form that can be played back without running it."""

import copy
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from surgery._snapshot import Path, Snapshot, describe, follow, set_contents
from surgery._tree import ATOMS, entries, rebuilt
from surgery.tiling.phantom import NotParallel


@dataclass(frozen=True)
class _Existing:
    """An object that was there before the call."""

    path: Path


@dataclass(frozen=True)
class _NewTensor:
    index: int
    description: Hashable


@dataclass(frozen=True)
class _NewNode:
    kind: type
    inside: tuple[tuple[Any, Any], ...]
    prototype: Any = field(compare=False)


@dataclass(frozen=True)
class Effects:
    """A call's result and its changes to the state, with holes for the tensors that it made.

    Two calls that differ only in those tensors' values have equal effects.
    """

    result: Any
    changes: tuple[tuple[Path, tuple[tuple[Any, Any], ...]], ...]

    @staticmethod
    def capture(before: Snapshot, result: Any) -> tuple["Effects", list[Tensor]]:
        """The effects of the call that has run since ``before``, and the tensors for the holes."""
        if kind := before.opaque_change():
            raise NotParallel(f"a tile's call changes the state of a {kind}, which other ranks can't follow")
        recorder = _EffectsRecorder(before)
        effects = Effects(
            recorder.template(result),
            tuple((before.paths[id(node)], recorder.templates(new)) for node, _, new in before.changes()),
        )
        return effects, recorder.tensors

    def play(self, root: Any, tensors: Sequence[Tensor]) -> Any:
        """Make the same changes under ``root``, and return the result, with ``tensors`` in the holes."""
        player = _EffectsPlayer(root, tensors)
        try:
            result = player.build(self.result)
            changes = [(follow(root, path), player.build_all(inside)) for path, inside in self.changes]
        except (AttributeError, LookupError, TypeError) as error:
            raise NotParallel(f"the model's state is not as it was in the dry run ({error!r})") from error
        for node, inside in changes:
            set_contents(node, inside)
        return result


class _EffectsRecorder:
    def __init__(self, before: Snapshot) -> None:
        self.before = before
        self.tensors: list[Tensor] = []
        self._done: dict[int, Any] = {}

    def templates(self, inside: Sequence[tuple[Any, Any]]) -> tuple[tuple[Any, Any], ...]:
        return tuple((key, self.template(value)) for key, value in inside)

    def template(self, value: Any) -> Any:
        if isinstance(value, (*ATOMS, set, frozenset, range)):
            return value
        if id(value) in self.before.paths:
            return _Existing(self.before.paths[id(value)])
        if id(value) not in self._done:
            self._done[id(value)] = None
            self._done[id(value)] = self._new(value)
        if self._done[id(value)] is None:
            raise NotParallel(f"a tile's call leaves behind a {type(value).__name__} that contains itself")
        return self._done[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _NewTensor(len(self.tensors) - 1, describe(value))
        if not (inside := entries(value)) and not isinstance(value, (tuple, list, dict, deque)):
            raise NotParallel(f"a tile's call leaves behind a {type(value).__name__}, which can't be rebuilt")
        templates = self.templates(inside)
        return _NewNode(type(value), templates, rebuilt(value, dict(templates)))


class _EffectsPlayer:
    def __init__(self, root: Any, tensors: Sequence[Tensor]) -> None:
        self.root, self.tensors = root, tensors
        self._done: dict[int, Any] = {}

    def build_all(self, inside: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        return [(key, self.build(template)) for key, template in inside]

    def build(self, template: Any) -> Any:
        if isinstance(template, _Existing):
            return follow(self.root, template.path)
        if isinstance(template, _NewTensor):
            return self.tensors[template.index]
        if not isinstance(template, _NewNode):
            return copy.copy(template)
        if id(template) not in self._done:
            self._done[id(template)] = rebuilt(template.prototype, dict(self.build_all(template.inside)))
        return self._done[id(template)]
