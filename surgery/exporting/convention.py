"""Calling a graph like the method that it came from."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from surgery._digest import digest
from surgery._meta import Geometry
from surgery._snapshot import is_same
from surgery._torch import is_autocasting, storage_id
from surgery._torch.compiler import compiling_the_method, only_inlined, without_compiler
from surgery._torch.exporting import has_dispatch_modes, without_autocast
from surgery._torch.subclasses import is_foreign
from surgery._tree import ATOMS, Attribute, entries, find, rebuilt, replace
from surgery.exporting.builder import is_dense
from surgery.exporting.running import Runner
from surgery.exporting.weights import Sharing
from surgery.sharding.subclass import DistributedTensor, Proxy

_ANY_CALL = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)

#: A value inside the arguments, by a path such as ``masks[0]``.
Entry = tuple[str, Any]


class Arguments:
    """The example's arguments, as far as later ones must be like them: in all but their tensors' values."""

    def __init__(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.signature = _ANY_CALL
        with suppress(TypeError, ValueError):  # a decorator may take more than it shows
            signature = inspect.signature(method.forward if isinstance(method, nn.Module) else method)
            signature.bind(*args, **kwargs)
            self.signature = signature
        found = self.entries(args, kwargs)
        self._described = [(path, _described(value)) for path, value in found]
        self._kept = [value for _, value in found if _is_opaque(value)]  # so that their ids stay theirs
        for path, value in found:
            if isinstance(value, Tensor) and not is_plain(value):
                raise TypeError(f"a graph takes plain dense tensors, but {path} is {_described(value)}")

    def entries(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Entry]:
        """The same list for all ways to spell a call."""
        found: list[Entry] = []
        for name, value in self.signature.bind(*args, **kwargs).arguments.items():
            parameter = self.signature.parameters[name]
            if parameter.kind is Parameter.VAR_KEYWORD:
                found += (entry for key in sorted(value) for entry in _walk(key, value[key]))
            elif not (isinstance(value, ATOMS) and is_same(value, parameter.default)):
                found += _walk(name, value)
        return found

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Those of a call that is like the example."""
        found = self.entries(args, kwargs)
        if (described := [(path, _described(value)) for path, value in found]) != self._described:
            was, now = dict(self._described), dict(described)
            path = next((path for path in {**was, **now} if was.get(path) != now.get(path)), None)
            if path is None:
                raise ValueError("the items of a dict are in another order than when this graph was exported")
            raise ValueError(
                f"{path} is {now.get(path, 'not given')}, but was {was.get(path, 'not given')} when this "
                "graph was exported. A graph serves one kind of call: export another for this one"
            )
        return [value for _, value in found if isinstance(value, Tensor)]


def is_plain(tensor: Tensor) -> bool:
    return (
        not isinstance(tensor, (DistributedTensor, Proxy))
        and not is_foreign(type(tensor))
        and is_dense(tensor)
    )


def _walk(path: str, node: Any, above: tuple[int, ...] = ()) -> Iterator[Entry]:
    if id(node) not in above:
        yield path, node
        for key, value in entries(node):
            step = f".{key.name}" if isinstance(key, Attribute) else f"[{key!r}]"
            yield from _walk(path + step, value, (*above, id(node)))


def _described(value: Any) -> str:
    kind = type(value).__name__
    if isinstance(value, Tensor):
        if not is_plain(value):
            return f"a {kind}" if is_dense(value) else "a sparse or nested tensor"
        return f"a tensor of shape {tuple(value.shape)} and {value.dtype} on {value.device}"
    if _is_opaque(value):
        return f"the {kind} at {id(value):#x}"
    if isinstance(value, (*ATOMS, slice, range, set, frozenset)):
        return repr(value)
    if hasattr(value, "__array_interface__"):
        return f"a {kind} with the checksum {digest(repr(value).encode() + value.tobytes()):#x}"
    return f"a {kind} of length {len(value)}" if isinstance(value, (tuple, list, dict)) else f"a {kind}"


def _is_opaque(value: Any) -> bool:
    """Whether only its identity can be compared."""
    if isinstance(value, (Tensor, *ATOMS, slice, range, set, frozenset, tuple, list, dict)):
        return False
    return not hasattr(value, "__array_interface__") and not entries(value)


def with_own_tensors(node: Any, above: tuple[int, ...] = ()) -> Any:
    """A copy of each tensor for each place that has it, since later calls need not repeat one."""
    if isinstance(node, Tensor):
        return node.detach().clone().resolve_conj().resolve_neg()
    inner = () if id(node) in above else entries(node)
    changes = {
        key: new for key, old in inner if (new := with_own_tensors(old, (*above, id(node)))) is not old
    }
    return rebuilt(node, changes) if changes else node


class Input(NamedTuple):
    """A placeholder, as the graph was recorded with it."""

    name: str
    geometry: Geometry
    device: torch.device
    is_written: bool


class Convention:
    """Checks a call, runs the flat program on its tensors, and puts the results into the method's containers.

    Args:
        result: The method's, with any tensors in place of the graph's outputs.
        sharing: None if the graph is only for reading.
        writes_outside: Whether the graph writes to its inputs or to the model's tensors.
    """

    def __init__(
        self,
        arguments: Arguments,
        inputs: Sequence[Input],
        result: Any,
        sharing: Sharing | None,
        writes_outside: bool,
    ) -> None:
        self._writes_outside = writes_outside
        self._arguments, self._inputs, self._result, self._sharing = arguments, inputs, result, sharing
        self._slots = list(map(id, find(Tensor, result)))

    def wrap(self, program: Callable[..., Any]) -> Callable[..., Any]:
        runner = Runner(program, self._writes_outside)

        @only_inlined
        def forward(graph: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and args and isinstance(args[0], fx.Proxy):
                return self.outputs(program(graph, *args))  # a tracer gives one for each placeholder
            return self(program, runner, graph, args, kwargs)

        signature = self._arguments.signature
        parameters = [Parameter("self", Parameter.POSITIONAL_ONLY), *signature.parameters.values()]
        vars(forward).update(__signature__=signature.replace(parameters=parameters), __wrapped__=program)
        return forward

    @compiling_the_method(lambda *_: NotImplemented)
    def __call__(
        self, program: Callable[..., Any], /, runner: Runner, graph: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        if self._sharing is None:
            raise RuntimeError(
                "this graph is of a simulated rank, so it has no weights and no peers. To run one, apply "
                "the passes on the ranks of a job and export the model there"
            )
        given = self._arguments.tensors(args, kwargs)
        self._sharing.check(graph)
        self._check_use(given)
        with torch.no_grad(), without_autocast() if is_autocasting() else nullcontext():
            tensors = list(map(_as_recorded, given, self._inputs))
            is_watched = without_compiler(program) is not program or has_dispatch_modes()
            results = program(graph, *tensors) if is_watched else runner(graph, tensors)
            for original, tensor, recorded in zip(given, tensors, self._inputs):
                if recorded.is_written and tensor is not original:
                    original.copy_(tensor)
        return self.outputs(results)

    def inputs(self, *tensors: Any) -> list[Tensor]:
        """For an ``Interpreter``, which takes one for each placeholder."""
        if len(tensors) != len(self._inputs):
            raise TypeError(f"give a tensor for each of {', '.join(each.name for each in self._inputs)}")
        for tensor, (name, geometry, *_) in zip(tensors, self._inputs):
            if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (
                geometry.shape,
                geometry.dtype,
            ):
                raise ValueError(f"{name} must have the shape {tuple(geometry.shape)} and {geometry.dtype}")
        return list(map(_as_recorded, tensors, self._inputs))

    def outputs(self, tensors: Sequence[Tensor]) -> Any:
        by_slot = dict(zip(self._slots, tensors, strict=True))
        return replace(Tensor, lambda slot: by_slot[id(slot)], self._result)

    def _check_use(self, given: list[Tensor]) -> None:
        for tensor, (name, _, _, is_written) in zip(given, self._inputs):
            if tensor.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    f"{name} requires a gradient, but an exported graph is for inference: detach it, or call "
                    "the graph under torch.no_grad()"
                )
            if is_written and list(map(storage_id, given)).count(storage_id(tensor)) > 1:
                raise ValueError(f"the graph writes to {name}, which shares its memory with another input")

    def __deepcopy__(self, memo: Any) -> "Convention":
        return self


def _as_recorded(tensor: Tensor, recorded: Input) -> Tensor:
    """The graph's views count on the strides that it was recorded with."""
    shape, stride, *_ = recorded.geometry
    if tensor.stride() == stride and not (tensor.storage_offset() or tensor.is_conj() or tensor.is_neg()):
        return tensor
    if recorded.is_written and any(n > 1 and a != b for n, a, b in zip(shape, tensor.stride(), stride)):
        raise ValueError(  # with others, a step such as ``contiguous`` might have made a copy first
            f"the model writes to {recorded.name}, so it needs the example's strides {stride}, "
            f"not {tensor.stride()}"
        )
    return tensor.new_empty_strided(shape, stride).copy_(tensor)
