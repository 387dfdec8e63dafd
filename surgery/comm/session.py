"""The handshake before a call, and what a set of ranks remembers from one to the next."""

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import attrgetter, or_
from threading import current_thread, main_thread
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from surgery._device import is_capturing
from surgery._digest import digest
from surgery._torch import backward_id, base_of, without_any_torch_function
from surgery._torch.bulk import modules_in
from surgery._tree import find
from surgery.comm import threads
from surgery.comm.comparison import Disagreement, check_alike, check_equal
from surgery.comm.descriptions import Values, call_text, input_values, mode_texts
from surgery.comm.fingerprints import Fingerprint, Fingerprints
from surgery.comm.generators import KeptGenerators, SharedRNG
from surgery.comm.group import Ranks
from surgery.comm.host import HostGroup, Topic, all_equal, gather_bytes
from surgery.comm.waiting import PeerLost
from surgery.comm.weights import WeightWatch
from surgery.comm.world import position, settings

_LOADER_ADVICE = (
    "To train, load data with surgery.ReplicaLoader and not a DistributedSampler, or hand the Trainer or "
    "Accelerator to surgery.integrations.prepare. Replicas may pass batches of their own under "
    '("data_parallel", {"batch": "local"}).'
)
_ADVICE = (
    "Every rank must pass the same input values: give a pipeline a generator= with the same seed on all "
    f"ranks. {_LOADER_ADVICE} surgery.init(check_values=False) turns this check off."
)
_MOST_SIGNATURES = 4096

# What holds for all ranks if one says so.
_WEIGHTS_DUE, _ON_DEVICES, _OFF_MAIN_THREAD, _SEVERAL_THREADS, _BUSY, _CANCELLED = 1, 2, 4, 8, 16, 32


class MethodCall(NamedTuple):
    name: str
    #: The positional and the keyword arguments.
    inputs: tuple[Any, Any]
    owner: Any
    #: The tensors and the generators among the inputs.
    tensors: Sequence[Tensor]
    given: Sequence[Any]
    #: Those behind ``torch.randn`` on the host and on the inputs' devices.
    defaults: Sequence[torch.Generator]


@dataclass
class _Model:
    #: The same on all ranks for the same model, from its first call on.
    number: int = 0
    weights: WeightWatch = field(default_factory=WeightWatch)
    generators: KeptGenerators = field(default_factory=KeptGenerators)


class Session:
    """Its members make the same handshakes, and choose their next message by what those tell all of them."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.queue = ranks, threads.Queue()
        self._models: WeakKeyDictionary[nn.Module, _Model] = WeakKeyDictionary()
        self._calls = 0
        #: A checksum of the calls that this rank has gone backward through since the last handshake.
        self._backwards = 0
        #: The kinds of call whose inputs have been found alike.
        self._signatures: set[tuple[int, int]] = set()
        #: Those of the latest call's inputs on devices, until they are compared.
        self._on_devices: Fingerprints | None = None
        self._rng_states: dict[int, Any] = {}
        self._has_threads = False

    @staticmethod
    def of(ranks: Ranks) -> "Session":
        made = settings().sessions
        session: Session = made.get(ranks) or made.setdefault(ranks, Session(ranks))
        return session

    def begin(self, call: MethodCall) -> AbstractContextManager[None]:
        """Raise on all ranks if their calls differ. Inside the result they have the same RNG state."""
        job, queue, model = settings(), self.queue, self._model(call.owner)
        if job.alone_in:
            raise RuntimeError(
                f"{job.alone_in} runs on one rank, so it can't call {call.name}, which needs all"
            )
        modules = modules_in([call.owner]) if isinstance(call.owner, nn.Module) else []
        is_repeat = backward_id() != -1 or any(is_capturing(x.device) for x in call.defaults)
        compares = (job.check_values or job.debug) and not is_repeat
        text = call_text(call.name, call.tensors, call.given) + ", float32 sums" * job.float32_sums
        text += ", debugging" * job.debug + ", not checking values" * (not job.check_values)
        values = input_values(call.name, *call.inputs) if compares else Values()
        on_host, on_devices = values.on_host(), values.on_devices()
        modes = bytes(map(bool, map(attrgetter("training"), modules))) * compares
        others = model.generators.of(modules) | {f"input {i}": x for i, x in enumerate(call.given)}
        rng, thread = SharedRNG(call.defaults, others), current_thread()
        own_flags = (
            _WEIGHTS_DUE * bool(compares and modules and (model.weights.is_due(modules) or job.debug))
            | _ON_DEVICES * (on_devices is not None)
            | _OFF_MAIN_THREAD * (thread is not main_thread() and not is_repeat)
            | _SEVERAL_THREADS * queue.has_switched
            | _BUSY * (queue.obstacle is not None)
            | _CANCELLED * (job.cancelled and not is_repeat and len(self.ranks) == position()[1])
        )
        own = digest(text.encode()), on_host.checksum() ^ digest(modes), model.number, own_flags
        with self._explaining(), first_message_of(call.name, self.ranks):
            self._has_threads = bool(own_flags & (_OFF_MAIN_THREAD | _SEVERAL_THREADS))
            host = HostGroup.of(self.ranks)
            texts, checksums, numbers, all_flags, names, backwards, *rng_numbers = host.handshake(
                Topic.CONSISTENCY_CHECK, *own, digest(thread.name.encode()), self._backwards, *rng.numbers
            )
        flags, self._backwards, self._calls = reduce(or_, set(all_flags)), 0, self._calls + 1
        self._has_threads = bool(flags & (_OFF_MAIN_THREAD | _SEVERAL_THREADS | _BUSY))
        may_be_swapped = flags & _SEVERAL_THREADS or (flags & _OFF_MAIN_THREAD and not all_equal(names))

        with self._explaining():
            if flags & _BUSY:
                obstacle = max(gather_bytes(Topic.TEXT, (queue.obstacle or "").encode(), self.ranks))
                raise Disagreement(f"{call.name} was called while {obstacle.decode()}.")
            self.finish()
            if flags & _CANCELLED:
                raise CancelledError(f"the request was cancelled before {call.name}")
            if not all_equal(texts):
                check_alike({"what they call": Fingerprint(text)}, self.ranks, advice=_LOADER_ADVICE)
            if len(set(numbers) - {0}) > 1:
                raise Disagreement(f"the ranks have called {call.name} of different models.")
            if not all_equal(backwards) and not is_repeat:
                self._has_threads = True
                raise Disagreement("the ranks have not made the same backward passes since their last call.")
            if not all_equal(checksums):
                check_alike(on_host.read(), self.ranks, advice=_ADVICE, exactly=job.debug)
                check_equal(mode_texts(call.owner) if modules else {}, self.ranks, if_present=True)
            if may_be_swapped and not compares and not is_repeat:
                check_alike(input_values(call.name, *call.inputs).read(), self.ranks)
            if flags & _WEIGHTS_DUE:
                model.weights.compare(call.owner, self.ranks, job.debug)
            if modules and 0 in numbers:
                model.number = self._calls
        if flags & _ON_DEVICES:
            self._on_devices = on_devices or Fingerprints({})
            if (signature := (texts[0], model.number)) not in self._signatures or job.debug:
                self.finish()
                if len(self._signatures) >= _MOST_SIGNATURES:
                    self._signatures.clear()
                self._signatures.add(signature)
        return rng.continuing_from(rng.first_states(rng_numbers, host, self._rng_states))

    def finish(self) -> None:
        """Compare the latest call's inputs on devices.

        Their fingerprints were queued before the call's own kernels. So by its end they have usually arrived,
        and a host that waits for them leaves its device with work.
        """
        fingerprints, self._on_devices = self._on_devices, None
        if fingerprints is not None:
            (checksums,) = HostGroup.of(self.ranks).handshake(Topic.VALUES, fingerprints.checksum())
            if not all_equal(checksums):
                with self._explaining():
                    check_alike(fingerprints.read(), self.ranks, advice=_ADVICE, exactly=settings().debug)

    def abandon(self) -> None:
        """The latest call has raised, so it has no result that could be wrong."""
        self._on_devices = None

    def watch(self, result: Any) -> None:
        """Keep the backward pass through ``result`` and other threads' calls apart."""
        with without_any_torch_function():
            nodes = {base_of(x).grad_fn for x in find(Tensor, result)} - {None}
        if nodes:
            graph = threads.Graph(partial(self._note_backward, self._calls))
            for node in nodes:
                node.register_prehook(graph)

    def _note_backward(self, call: int) -> None:
        self._backwards = hash((self._backwards, call))

    def _model(self, owner: Any) -> _Model:
        if not isinstance(owner, nn.Module):
            return _Model()
        return self._models.get(owner) or self._models.setdefault(owner, _Model())

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (Disagreement, PeerLost) as error:
            if self._has_threads and threads.ADVICE not in str(error):
                error.args = (f"{error}\n{threads.ADVICE}",)
            raise


@contextmanager
def first_message_of(name: str, ranks: Ranks) -> Iterator[None]:
    """Goes round the first message of a call, which is lost if a rank does not make that call."""
    try:
        yield
    except PeerLost as error:
        raise PeerLost(
            f"rank {position()[0]} called {name}, but not all of ranks {list(ranks)} did. "
            f"Every rank must make the same calls.\n{error}"
        ) from error.__cause__
