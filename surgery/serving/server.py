"""A rank's end of the conversation: it holds the model, and runs the caller's operations on it."""

import os
import queue
import re
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any

from torch import Tensor, nn

from surgery._device import synchronize
from surgery._snapshot import Snapshot
from surgery._tree import find, replace
from surgery.comm.consistency import is_in_call
from surgery.comm.world import init, position, settings
from surgery.integrations.pipelines import reset_step_caches
from surgery.launch.channel import Channel, Message
from surgery.serving.arguments import survey
from surgery.serving.endpoint import MODEL, Answer, Call, Endpoint
from surgery.serving.errors import FROM_CALLER
from surgery.serving.model import (
    Blueprint,
    WeightCounts,
    has_split_weights,
    parts_of,
    takes_turns,
    weights_digest,
)
from surgery.serving.reference import Kind, Operation
from surgery.sharding.subclass import Proxy
from surgery.sharding.tensor import full_tensor


class Server(Endpoint):
    """Serves ``channel`` until the caller closes it.

    Args:
        build: Makes the model, when the caller asks for it.
        abort: Is called on another thread with the reason, if the caller has gone or has given up.
    """

    whereabouts = "in the caller"

    def __init__(
        self, channel: Channel, build: Callable[["Server"], Any], abort: Callable[[str], None]
    ) -> None:
        device = init()
        super().__init__(device, device.type)
        self.rank = position()[0]
        self.speaks = self.rank == 0
        self._channel, self._build, self._abort, self._job = channel, build, abort, settings()
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        #: The numbers of this rank's own calls, within the caller's latest one.
        self._numbers: Any = None
        #: Whether the inbox has been read up to a cancellation. That is at the same call on all ranks.
        self._is_cancelled = False
        self._thread: threading.Thread | None = None
        #: The methods that have turned out to be requests.
        self._requests: set[str] = set()

    def serve(self) -> None:
        init()  # a new thread has yet to select the device
        self._thread = threading.current_thread()
        listener = threading.Thread(target=self._listen, name="surgery listener", daemon=True)
        listener.start()
        with suppress(ConnectionError):
            while (message := self._inbox.get()).kind != "close":
                if message.kind == "call":
                    self._serve(message)
                del message  # its tensors need not wait for the next
            self._job.cancelled = False
            self._channel.send(Message("closed"))
        listener.join()

    def build(self, blueprint: Blueprint) -> Any:
        self.from_host = blueprint.from_host and self.device_type != "cpu"
        return blueprint.build(self.device)

    def _listen(self) -> None:
        try:
            while (message := self._channel.receive()).kind not in ("close", "abort"):
                if message.kind == "cancel" or (message.kind == "call" and message.content.live is not None):
                    self._job.cancelled = message.kind == "cancel"
                self._inbox.put(message)
        except ConnectionError:
            message = Message("abort", "the caller has gone")
        if message.kind == "abort":
            self._abort(message.content)
        self._inbox.put(Message("close"))

    def _serve(self, message: Message) -> None:
        call: Call = message.content
        if is_outermost := call.live is not None:
            self.keep_only(call.live or frozenset())
            self._is_cancelled = False
            call.modes.adopt_settings()
        if call.folder is not None:
            with suppress(OSError):
                os.chdir(call.folder)
        self.adopt_random_states(call.random)
        effects: dict[str, Any] = {}
        outer, self._numbers = self._numbers, ((call.number, index) for index in count())
        reply = self.answer(message, lambda operation: self._run(operation, effects))
        self._numbers = outer
        answer: Answer = reply.content
        if answer.raised and is_outermost and call.kind in (Kind.REQUEST, Kind.METHOD):
            with suppress(Exception):  # the first error is the one to tell
                reset_step_caches(parts_of(self.objects.get(MODEL)))
        if any(effects.values()) and self.speaks and not call.sets_a_flag:
            effects["weights"] = weights_digest(self.objects[MODEL])
        self._channel.send(reply._replace(content=answer._replace(**effects)))

    def _run(self, operation: Operation, effects: dict[str, Any]) -> Any:
        """Fills ``effects`` with those fields of the answer that tell what has become of the model."""
        kind, name, function, args, kwargs = operation
        if MODEL not in self.objects:
            self.objects[MODEL] = self._build(self)
            effects["is_change"] = True
            return self.objects[MODEL]
        if kind in (Kind.READ, Kind.COPY):
            return function(*args, **kwargs)
        model = self.objects[MODEL]
        if kind is Kind.SAVE:
            return self._alone(operation)
        args, kwargs = tuple(map(self._placed, args)), {key: self._placed(x) for key, x in kwargs.items()}
        is_unknown = kind is Kind.METHOD and name not in self._requests
        before = Snapshot(model) if is_unknown and self.speaks else None
        weights = WeightCounts(model) if self.speaks else None
        try:
            result = self.gathered(function(*args, **kwargs))
        finally:
            # A rank whose device is still waiting for another must not answer: it is out of step.
            synchronize(self.device)
            effects["has_written"] = weights is not None and weights.have_changed()
        if kind is Kind.CHANGE:
            effects["is_change"] = True
        elif kind is Kind.METHOD and self.speaks:
            if _is_output(result):
                self._requests.add(name)
            else:
                is_silent = result is None or (self.is_live(result) and not hasattr(result, "__next__"))
                effects["is_change"] = (
                    is_silent or effects["has_written"] or before is None or _differs(before)
                )
        return result

    def _alone(self, operation: Operation) -> Any:
        """Ranks that wrote the same files at once would ruin them."""
        _, name, function, (method, *args), kwargs = operation
        if has_split_weights(getattr(method, "__self__", None)):
            raise RuntimeError(
                f"{name} needs whole weights, and these are split over the ranks. For a module, use "
                "on_ranks(surgery.save_checkpoint, path)"
            )
        self._job.alone_in = name
        try:
            return function(method, *args, **kwargs) if self.speaks else None
        finally:
            self._job.alone_in = None

    def _placed(self, argument: Any) -> Any:
        """A new module or tensor goes where the model is, and a device's name means this rank's device."""
        if type(argument) is str and re.fullmatch(rf"{self.device_type}:\d+", argument):
            return str(self.device)
        if self.from_host and type(argument) in (Tensor, nn.Parameter) and argument.is_cpu:
            moved = argument.to(self.device)
            return moved if type(argument) is Tensor else nn.Parameter(moved.detach(), argument.requires_grad)
        if self.from_host and isinstance(argument, nn.Module):
            is_new = all(argument is not known for known in self.objects.values())
            return argument.to(self.device) if is_new else argument
        return argument

    def perform(self, operation: Operation) -> Any:
        if threading.current_thread() is not self._thread:
            raise RuntimeError(
                f"{operation.name} is the caller's, and only the model's own thread can use it"
            )
        if is_in_call() and takes_turns(self.objects[MODEL]):
            raise RuntimeError(
                f"{operation.name} runs in the caller, once for all ranks. So it can't be used inside a "
                "module whose branches, tiles or stages run on different ranks"
            )
        number = next(self._numbers)
        message, nodes = self.pack_call(number, operation, self.is_live, [])
        if not self._is_cancelled:
            self._channel.send(message)
        while not self._is_cancelled:
            message = self._inbox.get()
            if message.kind == "call":
                self._serve(message)
            elif message.kind == "answer":
                if message.content.number != number:  # it is for the first rank, which is saving
                    continue
                self.adopt_random_states(message.content.random)
                result = self.outcome(message, operation.kind, nodes)
                if message.content.raised:
                    raise self._caller_error(message)
                return result
            else:
                self._is_cancelled = True
                if message.kind == "close":
                    self._inbox.put(message)
        raise CancelledError(f"the request was cancelled before {operation.name}")

    def _caller_error(self, message: Message) -> Exception:
        error = self.error_in(message, self.rank)
        vars(error)[FROM_CALLER] = message.content.number
        return error

    def is_live(self, value: Any) -> bool:
        model = self.objects.get(MODEL)
        is_part = any(value is part for part in (model, *getattr(model, "__dict__", {}).values()))
        return (
            is_part and hasattr(value, "__dict__") and not isinstance(value, (Tensor, dict))
        ) or super().is_live(value)

    def _whole(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Proxy):
            with nullcontext() if self.speaks else suppress(RuntimeError):  # only the first rank may have it
                tensor = tensor.clone()  # any use waits for its values
        whole = full_tensor(tensor)
        is_split_weight = isinstance(tensor, nn.Parameter) and whole is not tensor
        return nn.Parameter(whole.detach(), tensor.requires_grad) if is_split_weight else whole

    def gathered(self, value: Any) -> Any:
        """All ranks take part, also those that send nothing."""
        return replace(Tensor, self._whole, value)


def _is_output(result: Any) -> bool:
    """Whether it holds a tensor, an array or an image."""
    _, arrays = survey(result, lambda x: hasattr(type(x), "__array_interface__"))
    return bool(arrays) or any(True for _ in find(Tensor, result))


def _differs(before: Snapshot) -> bool:
    return any(True for _ in before.changes()) or bool(before.refilled())
