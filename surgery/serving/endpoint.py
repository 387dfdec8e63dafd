"""One end of the conversation between the caller and the ranks.

The protocol is the same both ways. A ``call`` is an operation on an object that the other end has exported,
and its ``answer`` has the result, what it changed in its arguments, and the generators' states. While an end
waits for an answer it serves calls, so a request may run a callback, which may use the model.
"""

import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from surgery._rng import is_generator, set_state, state_of
from surgery._tree import replace
from surgery.launch.channel import Message
from surgery.launch.pickling import dumps, loads
from surgery.serving.ambient import Modes, States, adopt_random_states, random_states
from surgery.serving.arguments import Copies, make_changes, survey
from surgery.serving.errors import Raised, assembled, parts
from surgery.serving.read_only import read_only
from surgery.serving.reference import Description, Handle, Kind, Operation, is_reference, refer_to
from surgery.state.watch import Changes

#: The key of the model. Any other object's is the number of the call that exported it, and an index.
MODEL = (0, 0)

_MINE, _YOURS, _ARGUMENT, _CLASS = range(4)
_COMPUTING = (Kind.REQUEST, Kind.METHOD)


class Packet(NamedTuple):
    """A pickle, whose tensors are in the buffers of its message."""

    data: bytes
    #: The sender's keys for the classes that it holds copies of.
    classes: Sequence[Any] = ()
    #: Another, for a receiver in the sender's process, whose classes those copies would overwrite.
    without_classes: bytes | None = None


class Call(NamedTuple):
    number: Any
    kind: Kind
    name: str
    #: Of the ranks, only the first sends one.
    packet: Packet | None
    modes: Modes
    random: States
    #: The receiver's objects that the sender still refers to. None in a call that is made inside another.
    live: frozenset[Any] | None = None
    folder: str | None = None

    @property
    def sets_a_flag(self) -> bool:
        """Whether a callback sets one of the running request's, as ``pipe._interrupt`` is."""
        return self.live is None and self.kind is Kind.CHANGE and self.name.startswith("_")


class Answer(NamedTuple):
    number: Any
    packet: Packet | None
    raised: Raised | None
    random: States
    live: frozenset[Any] = frozenset()
    #: Whether to repeat the call after a restart.
    is_change: bool = False
    #: Whether it has written to the weights.
    has_written: bool = False
    #: After either, the digest of the weights.
    weights: int | None = None


class Endpoint(ABC):
    """Holds the objects that the other end refers to, and the references to that end's.

    Args:
        device: Where the tensors that arrive from an accelerator go.
        device_type: That of the ranks.
    """

    #: Of the other end's objects, for messages.
    whereabouts: str

    def __init__(self, device: torch.device, device_type: str) -> None:
        self.device, self.device_type = device, device_type
        self.objects: dict[Any, Any] = {}
        self.references: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        #: By key, classes that can't be imported, such as a notebook's.
        self.classes: dict[Any, type] = {}
        #: By id, the keys of those that the other end has too.
        self.shared: dict[int, Any] = {}
        #: Whether the first rank and the caller are threads of one process.
        self.is_beside = False
        #: Whether it sends results and arguments, as the caller and the first rank do.
        self.speaks = True
        #: Whether host tensors that arrive are to be moved to ``device``.
        self.from_host = False
        #: Those among the arguments of the running calls. A callback may draw from them too.
        self._generators: dict[Any, Any] = {}

    @abstractmethod
    def perform(self, operation: Operation) -> Any:
        """Have the other end run it, and return or raise what it does."""

    def share(self, classes: dict[Any, type]) -> None:
        self.classes |= classes
        self.shared |= {id(cls): key for key, cls in classes.items()}

    def share_script(self) -> None:
        """All ranks of a launcher's job have run the same script so far."""
        members = vars(sys.modules["__main__"]).items()
        self.share({name: x for name, x in members if isinstance(x, type) and x.__module__ == "__main__"})

    def keep_only(self, live: frozenset[Any]) -> None:
        self.objects = {key: value for key, value in self.objects.items() if key in live or key == MODEL}

    @contextmanager
    def sharing_generators(self, number: Any, nodes: list[Any]) -> Iterator[None]:
        outer = self._generators
        self._generators = outer | {(number, i): x for i, x in enumerate(nodes) if is_generator(type(x))}
        try:
            yield
        finally:
            self._generators = outer

    def random_states(self) -> States:
        return random_states(self.device_type) | {key: state_of(x) for key, x in self._generators.items()}

    def adopt_random_states(self, states: States) -> None:
        adopt_random_states(states, self.device_type)
        for key in states.keys() & self._generators.keys():
            set_state(self._generators[key], cast(bytes, states[key]))

    def describe(self, value: Any) -> Description:
        return Description.of(value)

    def new_reference(self, handle: Handle) -> Any:
        return refer_to(handle)

    def is_live(self, value: Any) -> bool:
        """Whether a copy of this result would not do."""
        cls = type(value)
        is_context = (
            hasattr(cls, "__enter__") and not hasattr(cls, "__array_interface__") and not _is_data(value)
        )
        return callable(value) or is_context or isinstance(value, (Iterator, RemovableHandle))

    def gathered(self, value: Any) -> Any:
        """``value`` in a form that can be sent."""
        return value

    def pack_call(
        self, number: Any, operation: Operation, stays: Callable[[Any], bool], used: list[Handle]
    ) -> tuple[Message, list[Any]]:
        """The message, and the parts of the arguments that the other end may change."""
        kind, name, function, args, kwargs = operation
        args, kwargs = self.gathered((args, kwargs))
        nodes, staying = survey((args, kwargs), stays)
        if kind not in _COMPUTING:  # its other arguments may come to hold parts of the model
            nodes = [x for x in nodes if isinstance(x, Tensor) or is_generator(type(x))]
        buffers: list[bytearray] = []
        tokens = self._export(number, staying)
        packet = self._pack((function, args, kwargs, nodes), buffers, tokens, used, f"an argument of {name}")
        call = Call(number, kind, name, packet, Modes.current(self.device_type), self.random_states())
        return Message("call", call, buffers), nodes

    def answer(self, message: Message, run: Callable[[Operation], Any]) -> Message:
        """Have ``run`` perform a call's operation."""
        call: Call = message.content
        result = error = copies = None
        nodes: list[Any] = []
        try:
            assert call.packet is not None
            from_host = self.from_host and call.kind is not Kind.CHANGE
            with torch.inference_mode(False):  # torch counts no writes to inference tensors
                function, args, kwargs, nodes = self._unpack(call.packet, message.buffers, from_host)
            copies = Copies(nodes, call.kind in _COMPUTING) if nodes and self.speaks else None
            with call.modes.entered(), self.sharing_generators(call.number, nodes):
                result = self.gathered(run(Operation(call.kind, call.name, function, args, kwargs)))
        except Exception as raised:
            error = raised

        buffers: list[bytearray] = []
        is_late = error is None
        packet, tokens = None, {id(node): (_ARGUMENT, index) for index, node in enumerate(nodes)}
        changes = Changes() if copies is None else copies.changes()
        try:
            if call.kind is not Kind.COPY:
                stays = (lambda x: not _is_data(x)) if call.kind is Kind.READ else self.is_live
                tokens |= self._export(
                    call.number, survey(result, lambda x: id(x) not in tokens and stays(x))[1]
                )
            packet = self._pack((result, changes), buffers, tokens, [], f"the result of {call.name}")
        except Exception as raised:
            error = error or raised
        told = None if error is None else self._told(error, buffers)._replace(is_late=is_late)
        answer = Answer(call.number, packet, told, self.random_states(), frozenset(self.references))
        return Message("answer", answer, buffers)

    def outcome(self, message: Message, kind: Kind, nodes: list[Any]) -> Any:
        """Make the same changes to the arguments as an answer tells of, and return its result."""
        if (packet := message.content.packet) is None:
            return None
        result, changes = self._unpack(packet, message.buffers, self.from_host, nodes)
        make_changes(changes)
        if kind is Kind.READ:
            return read_only(result)
        return result if kind is Kind.COPY else replace(nn.Parameter, read_only, result)

    def error_in(self, message: Message, rank: int) -> Exception:
        """The exception of an answer, or else one of the nearest class that this process has."""
        raised: Raised = message.content.raised
        if raised.packet is not None:
            with suppress(Exception):
                return assembled(self._unpack(raised.packet, message.buffers, False))
        return raised.failure.error(rank)

    def _told(self, error: Exception, buffers: list[bytearray]) -> Raised:
        with suppress(Exception):
            return Raised.of(error, self._dump(parts(error), buffers, {}, []))
        return Raised.of(error, None)

    def _export(self, number: Any, values: list[Any]) -> dict[int, Any]:
        """By id, a token for each. All ranks export the same objects, though only the first tells of them."""
        tokens = {}
        for index, value in enumerate([*values, *([self.objects[MODEL]] if MODEL in self.objects else [])]):
            key = MODEL if value is self.objects.get(MODEL) else (number, index)
            self.objects[key] = value
            tokens[id(value)] = _MINE, key, self.describe(value)
        return tokens

    def _pack(
        self, value: Any, buffers: list[bytearray], tokens: dict[int, Any], used: list[Handle], what: str
    ) -> Packet | None:
        try:
            return self._dump(value, buffers, tokens, used) if self.speaks else None
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TypeError(f"{what} can't be sent between the caller and the ranks: {error}") from error

    def _dump(
        self, value: Any, buffers: list[bytearray], tokens: dict[int, Any], used: list[Handle]
    ) -> Packet:
        known = self.shared

        def refer(part: Any) -> Any:
            if id(part) in known:
                return _CLASS, known[id(part)]
            if is_reference(part) and (handle := part._surgery_handle).owner is self:
                used.append(handle)
                return _YOURS, handle.key
            return tokens.get(id(part))

        data, copied = dumps(value, buffers=buffers, refer=refer)
        self.classes |= {id(cls): cls for cls in copied}
        if not copied or not self.is_beside:
            return Packet(data, list(map(id, copied)))
        known = known | {id(cls): id(cls) for cls in copied}
        return Packet(data, list(map(id, copied)), dumps(value, buffers=buffers, refer=refer)[0])

    def _unpack(
        self, packet: Packet, buffers: Sequence[Any], from_host: bool, nodes: Sequence[Any] = ()
    ) -> Any:
        def resolve(token: Any) -> Any:
            tag, key, *description = token
            if tag == _MINE:
                if (reference := self.references.get(key)) is None:
                    reference = self.references[key] = self.new_reference(Handle(key, description[0], self))
                return reference
            if tag == _YOURS and key not in self.objects:
                raise ReferenceError("this object was lost when the ranks were restarted: ask for it again")
            return {_YOURS: self.objects, _ARGUMENT: nodes, _CLASS: self.classes}[tag][key]  # type: ignore[index]

        data = (self.is_beside and packet.without_classes) or packet.data
        value, copied = loads(data, device=self.device, buffers=buffers, resolve=resolve, from_host=from_host)
        if MODEL in self.objects:  # the caller could not count on new ranks to have them
            self.share(dict(zip(packet.classes, copied)))
        return value


def _is_data(value: Any) -> bool:
    """Whether it is an array, a set, or a value that can't change, such as a path or a frozen dataclass."""
    cls = type(value)
    if callable(value):
        return False
    if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return cls in (set, bytearray) or cls.__hash__ not in (None, object.__hash__)
    return cls.__module__ == "numpy" or getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
