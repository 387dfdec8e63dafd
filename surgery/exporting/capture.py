"""From a rewritten model to this rank's graph.

The model is called until its layouts have settled, and recorded twice. The first recording is the graph.
The second starts from the state that the first has left, and shows whether that state matters.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from surgery._device import default_generators
from surgery._meta import Geometry
from surgery._snapshot import Snapshot
from surgery._torch import storage_id
from surgery._torch.compiler import eagerly
from surgery._torch.exporting import claiming_to_compile, set_convention
from surgery._tree import entries, find, replace
from surgery.analysis.call import ModelCall
from surgery.analysis.planning.memory import NoValues
from surgery.comm.simulation import simulation
from surgery.exporting import verification
from surgery.exporting.builder import Builder, is_dense
from surgery.exporting.convention import Arguments, Convention, Input, is_plain, with_own_tensors
from surgery.exporting.peers import Peers
from surgery.exporting.recorder import UNSEEN_KERNEL, Fault, Recorder
from surgery.exporting.running import ExportedGraph
from surgery.exporting.state import State, Undo, changed_names
from surgery.exporting.weights import Sharing, Weights
from surgery.layers.linear import is_learning, stop_learning
from surgery.sharding.deferred.steps import without_stretches

_KEEPS_STATE = (
    "the model keeps state from one call to the next, in {}.\nA graph would repeat this one call. "
    "Turn the cache or the counter off, or export a part of the model that has none."
)


class _Recording(NamedTuple):
    recorder: Recorder
    inputs: list[Input]
    result: Any
    fault: Fault | None


class Capture:
    def __init__(self, model: Any, call: ModelCall) -> None:
        self.model, self.call, self.method = model, call, call.target(model)
        self.peers = Peers(model, call)
        self.arguments = Arguments(self.method, call.args, call.kwargs)
        tensors = [*find(Tensor, (call.args, call.kwargs)), *(x.tensor for x in Weights(model).all)]
        self.generators = default_generators(tensor.device for tensor in tensors)
        self._written: set[int] = set()
        #: The tensors that an ordinary call has returned.
        self._ordinary: list[Tensor] | None = None
        self._is_inference = torch.is_inference_mode_enabled()

    def graph(self) -> fx.GraphModule:
        with torch.inference_mode(False), torch.no_grad(), eagerly(), without_stretches():
            first, second, fault = self._attempt()
            if fault and fault.is_value_read:  # libraries leave out their checks on values for the compiler
                with claiming_to_compile():
                    first, second, fault = self._attempt()
            self._raise(fault)
            graph = self._module(first)
            if not simulation():
                self._raise(self.peers.agree(self._verify(graph, first, second)))
            return graph

    def _raise(self, fault: Fault | None) -> None:
        if fault:
            raise RuntimeError(f"can't export {type(self.model).__name__}.{self.call.method}: {fault.text}")

    def _state(self) -> State:
        return State(self.model, (self.call.args, self.call.kwargs), self.generators)

    @contextmanager
    def _undone(self) -> Iterator[State]:
        """Afterwards the model, the arguments and the generators are as they were."""
        state = self._state()
        undo = Undo(state.storages)
        try:
            with torch.inference_mode(self._is_inference), torch.no_grad(), undo:
                yield state
        finally:
            undo.restore()
            state.restore()
            self._written |= undo.written

    def _own_arguments(self) -> tuple[Any, Any, list[tuple[str, Tensor]]]:
        args, kwargs = with_own_tensors((self.call.args, self.call.kwargs))
        return args, kwargs, [x for x in self.arguments.entries(args, kwargs) if isinstance(x[1], Tensor)]

    def _warm_up(self) -> None:
        """These calls also make the ranks' consistency check."""
        while True:
            with self._undone():
                args, kwargs, _ = self._own_arguments()
                result = list(find(Tensor, self.method(*args, **kwargs)))
                self._ordinary = self._ordinary or [x.clone() for x in result if is_plain(x)]
            if not any(map(is_learning, self.peers.modules)):
                break
        for module in self.peers.modules:
            stop_learning(module)

    def _attempt(self) -> tuple[_Recording, _Recording, Fault | None]:
        with suppress(NoValues):  # in a simulation; the recording will tell where
            self._warm_up()
        with self._undone() as start:
            first = self._record(start)
            if fault := self.peers.agree(first.fault):
                return first, first, fault
            start.rng.restore()
            between = self._state()
            signature = between.signature
            second = self._record(between)
            fault = self._kept_state(first, second, between, signature) or second.fault
            return first, second, self.peers.agree(fault)

    def _record(self, state: State) -> _Recording:
        builder = Builder(Weights(self.model), self._written)
        recorder = Recorder(builder, self.generators, may_draw=self.peers.is_alone)
        args, kwargs, tensors = self._own_arguments()
        for path, tensor in tensors:
            builder.add_input(re.sub(r"\W+", "_", path).strip("_"), tensor)
        geometries = [Geometry.of(tensor) for _, tensor in tensors]
        containers = Snapshot(self.arguments.signature.bind(*args, **kwargs).arguments)
        try:
            result = recorder.record(self.method, args, kwargs)
        except Exception:
            if recorder.fault is None:
                raise
            result = None  # the fault is the cause, as in a simulation, which has no values to go on with
        inputs = [
            Input(path, geometry, x.device, bool((storage := builder.known(x)) and storage.is_written))
            for (path, x), geometry in zip(tensors, geometries)
        ]
        reshaped = (path for (path, x), geometry in zip(tensors, geometries) if Geometry.of(x) != geometry)
        text = (
            _changed_argument([*changed_names(containers), *reshaped])
            or _drawn_in_python(state)
            or _outside_write(builder, state)
            or _unfit_result(result, builder)
        )
        return _Recording(recorder, inputs, result, recorder.fault or (Fault(text) if text else None))

    def _kept_state(
        self, first: _Recording, second: _Recording, between: State, signature: Any
    ) -> Fault | None:
        """What a call leaves behind is harmless if the next one leaves the like, and builds nothing on it."""
        after = self._state()
        for tensor in filter(is_dense, second.recorder.builder.given):
            storage, key = first.recorder.builder.known(tensor), storage_id(tensor)
            is_replaced = key in between.storages and key not in after.storages
            if is_replaced or (storage and storage.varies and not storage.is_given):
                return Fault(_KEEPS_STATE.format(between.name_of(tensor)))
            if storage is None and key not in between.storages and not second.fault:
                return Fault(f"the model uses a tensor that no torch operator has made.\n{UNSEEN_KERNEL}.")
        if after.signature != signature:
            return Fault(_KEEPS_STATE.format(next(changed_names(between), "its hooks")))
        return None

    def _module(self, recording: _Recording) -> fx.GraphModule:
        builder, outputs = recording.recorder.builder, list(find(Tensor, recording.result))
        builder.finish([node for node in map(builder.node_of, outputs) if node])
        attributes, sharing = builder.attributes, None
        if simulation():
            attributes = {name: _on_meta(x) for name, x in attributes.items()}
        else:
            weights = [weight for tied in builder.shared.values() for weight in tied]
            links = builder.weights.links_to(weights, recording.recorder.origins.called)
            sharing = Sharing(
                links, {name: (attributes[name], x[0].tensor) for name, x in builder.shared.items()}
            )
        outline = replace(Tensor, _on_meta, recording.result)
        convention = Convention(self.arguments, recording.inputs, outline, sharing, builder.writes_outside)
        set_convention(builder.graph, convention)
        return ExportedGraph(attributes, builder.graph, f"Exported{type(self.model).__name__}").eval()

    def _verify(self, graph: fx.GraphModule, *recordings: _Recording) -> Fault | None:
        first, second = (list(find(Tensor, each.result)) for each in recordings)
        with self._undone():
            results = verification.replay(graph, [tensor for _, tensor in self._own_arguments()[2]])
            tolerance = verification.tolerance(graph.graph, first, second)
            if not self._written and not verification.agree(second, first, tolerance):
                return Fault(
                    "two calls with the same inputs give different results, which a graph would not."
                )
            if not verification.agree(results, first, tolerance):
                return Fault(
                    "its graph gives another result than the model. The model may call a kernel that is no "
                    f"torch operator, or set a random seed.\n{UNSEEN_KERNEL}."
                )
            if not verification.resemble(results, self._ordinary or results):
                return Fault(
                    "the model takes another path while it is traced, with another result. So does "
                    "nn.TransformerEncoder at padded positions, unless enable_nested_tensor=False."
                )
        return None


def _changed_argument(names: Sequence[str]) -> str | None:
    if not names:
        return None
    return (
        f"the call changes its argument {names[0]}, as it would a cache.\nA graph can write to the tensors "
        "that it is given, but change nothing else. Call the method without a cache."
    )


def _drawn_in_python(state: State) -> str | None:
    if all(isinstance(source, torch.Generator) for source, _ in state.rng.changes()):
        return None
    return "the model draws from Python's or NumPy's generator.\nA graph would keep the example's numbers."


def _outside_write(builder: Builder, state: State) -> str | None:
    for tensor in filter(is_dense, builder.given):
        if (
            (storage := builder.known(tensor))
            and storage.is_written
            and storage_id(tensor) not in state.storages
        ):
            return _KEEPS_STATE.format("a tensor outside the model")
    return None


def _unfit_result(node: Any, builder: Builder, above: tuple[int, ...] = ()) -> str | None:
    if isinstance(node, Tensor):
        if not is_plain(node):
            return f"it returns a {type(node).__name__}, but a graph gives plain dense tensors."
        return None if builder.node_of(node) else "it returns a view that no torch operator has made."
    if isinstance(node, (Iterator, set)) or (callable(node) and not isinstance(node, type)):
        return f"it returns a {type(node).__name__}, which a graph can't make anew."
    inner = () if id(node) in above else entries(node)
    return next(filter(None, (_unfit_result(value, builder, (*above, id(node))) for _, value in inner)), None)


def _on_meta(tensor: Tensor) -> Tensor:
    meta = Geometry.of(tensor).on_meta()
    return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta
