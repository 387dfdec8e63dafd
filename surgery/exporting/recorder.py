"""Watching one call of the eager engine, beneath its tensor subclasses.

The call really runs, collectives included. What can't go into a graph is noted and not raised, so that
no rank leaves the others waiting, and no ``except`` in the model swallows it.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from surgery._rng import state_of
from surgery._scopes import setting
from surgery._torch import (
    OpOverload,
    decompose,
    without_any_torch_function,
    without_dispatch_modes,
)
from surgery._torch.exporting import has_results
from surgery._torch.subclasses import is_foreign_wrapper
from surgery._tree import ATOMS, operands
from surgery.comm.functional import recording
from surgery.exporting import operators
from surgery.exporting.builder import Builder, is_dense
from surgery.exporting.mode import LocalMode
from surgery.exporting.origins import Origins
from surgery.local.values import variables
from surgery.sharding.subclass import DistributedTensor

aten = torch.ops.aten

_LITERALS = (*ATOMS, torch.layout, torch.memory_format)

UNSEEN_KERNEL = "Register the kernel with torch.library.custom_op, so that the graph can call it"


class Fault(NamedTuple):
    """Why a call can't become a graph."""

    text: str
    #: Whether the model might do without, if it believed that it was being compiled.
    is_value_read: bool = False


class Recorder(LocalMode):
    """It runs under inference mode, where composite operators such as ``linear`` reach it whole.

    Args:
        generators: Torch's default ones.
        may_draw: Whether random numbers may go into the graph.

    Attributes:
        fault: The first one.
    """

    def __init__(self, builder: Builder, generators: Sequence[torch.Generator], may_draw: bool) -> None:
        super().__init__()
        self.builder, self.generators, self.may_draw = builder, generators, may_draw
        self.origins = Origins(builder.weights.paths)
        self.fault: Fault | None = None

    def record(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        was_caching, self.origins.top = torch.is_autocast_cache_enabled(), inspect.currentframe()
        torch.clear_autocast_cache()  # or the graph would hold casts of the weights
        try:
            torch.set_autocast_cache_enabled(False)
            with torch.inference_mode(), recording(), setting(variables, self.varies), _Reads(self), self:
                return method(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(was_caching)
            self.origins.top = None

    def varies(self, tensor: Tensor) -> bool:
        with without_any_torch_function():
            is_wrapper = isinstance(tensor, DistributedTensor) or is_foreign_wrapper(type(tensor))
            return is_wrapper or self.builder.varies(tensor)

    def refuse(self, cause: str, advice: str, is_value_read: bool = False) -> None:
        if self.fault is None:
            self.fault = Fault(f"{cause}{self.origins.current()}\n{advice}.", is_value_read)

    def refuse_read(self) -> None:
        self.refuse(
            "the model branches on the values of a tensor, or takes a number or a shape from them,",
            "A graph would keep what the example gave. Use tensor operations such as torch.where, pass a "
            "Python number, or export a part of the model that leaves this line out",
            is_value_read=True,
        )

    def note_higher_order(self, operator: Any) -> None:
        self.refuse(
            f"the model calls the higher-order operator {operator.name()}", "Use torch.compile for it"
        )

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.fault or op.namespace == "profiler":
            return op(*args, **kwargs)
        builder, tensors = self.builder, list(operands(args, kwargs))
        needs_values = all(map(is_dense, tensors)) and operators.needs_values(op, args, kwargs)
        if needs_values and operators.can_be_opened(op):
            with self:
                return decompose(op, args, kwargs)
        if needs_values and any(map(builder.varies, operators.deciding_operands(op, args, kwargs))):
            if op.namespace == "aten":
                self.refuse_read()
            self.refuse(f"only its values tell the shape of what {op} gives", "Give it a register_fake")

        is_literal = op is aten.lift_fresh.default  # from torch.tensor
        arguments: Any = None if is_literal else self._arguments(op, args, kwargs)
        varies = any(map(builder.varies, operators.sources(op, tensors)))
        states = self._rng_states(op)
        result = op(*args, **kwargs)
        if (has_drawn := states != self._rng_states(op)) and not self.may_draw:
            self.refuse(
                "the model draws random numbers",
                "The ranks' graphs could not agree on them. Call model.eval(), or pass the noise as an input",
            )
        if self.fault:
            return result

        is_collective, written = operators.is_collective(op), operators.writes(op, args, kwargs)
        has_effect = has_drawn or is_collective or not (written or has_results(op))
        varies = varies or has_drawn or is_collective
        is_constant = isinstance(result, Tensor) and not (varies or written)
        if is_literal or (is_constant and (needs_values or _is_upload(op, args, result))):
            builder.fold(result, self.origins.current())
        elif has_effect or written or not builder.is_redundant(result):
            op = self._as_view(op) if torch.Tag.inplace_view in op.tags else op
            if op is aten.slice.Tensor and (span := operators.span_of_slice(args, kwargs, result)):
                op, arguments = aten.narrow.default, ((arguments[0][0], *span), {})
            origin = self.origins.current()
            builder.add_call(
                op, arguments, result, origin, varies=varies, written=written, has_effect=has_effect
            )
        return result

    def _rng_states(self, op: OpOverload) -> list[bytes]:
        if not operators.may_draw(op):
            return []
        with without_dispatch_modes():
            return list(map(state_of, self.generators))

    def _as_view(self, op: OpOverload) -> OpOverload:
        """One node may stand for several tensors, so none can change its shape."""
        if (view := operators.out_of_place(op)) is None:
            self.refuse(f"the model changes the memory of a tensor with {op}", "Make a new tensor instead")
        return view or op

    def _arguments(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if op in operators.INDEXED:
            args = args[0], [x for index in args[1] for x in self._indices(index, args[0].device)], *args[2:]
        if op in (aten.copy_.default, aten.index_put.default, aten.index_put_.default):
            at = 1 if op is aten.copy_.default else 2
            args = *args[:at], self._uploaded(args[at], args[0].device), *args[at + 1 :]
        return tuple(self._argument(op, args)), {name: self._argument(op, x) for name, x in kwargs.items()}

    def _indices(self, index: Tensor | None, device: torch.device) -> list[Any]:
        """To find the positions in a mask is to wait for the device, so those of a constant are found now."""
        if index is not None and operators.is_mask(index) and index.ndim and not self.builder.varies(index):
            return [self.builder.constant(x.to(device, copy=True)) for x in index.nonzero(as_tuple=True)]
        return [self._uploaded(index, device)]

    def _uploaded(self, value: Any, device: torch.device) -> Any:
        """In place of a constant that an operator would copy to the device in each call, that copy."""
        is_remote = isinstance(value, Tensor) and value.is_cpu and device.type != "cpu"
        return (
            self.builder.constant(value.to(device)) if is_remote and not self.builder.varies(value) else value
        )

    def _argument(self, op: OpOverload, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._argument(op, item) for item in value]
        if isinstance(value, Tensor):
            if (node := self.builder.node_of(value)) is None:
                self.refuse("the model uses a view that no torch operator has made", UNSEEN_KERNEL)
            return node
        if isinstance(value, torch.Generator):
            self.refuse("the model draws from a generator of its own", "Pass the noise as an input")
        elif op.namespace == "c10d":
            self.refuse(
                f"the model communicates with {op}", "A graph can hold only torch's functional collectives"
            )
        elif not isinstance(value, (*_LITERALS, fx.Node)):
            self.refuse(f"the model gives {op} a {type(value).__name__}", "A graph can't hold one")
        return value


def _is_upload(op: OpOverload, args: tuple[Any, ...], result: Tensor) -> bool:
    return op.overloadpacket in operators.TRANSFERS and args[0].is_cpu and not result.is_cpu


class _Reads(TorchFunctionMode):
    """Tells the recorder of the ways to a tensor's values that pass by dispatch."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__deepcopy__:  # it would copy the storage itself
            return args[0].clone()
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            self.recorder.refuse("the model runs a backward pass", "A graph is for inference")
        if any(map(self.recorder.varies, operators.read_by_function(func, args, kwargs))):
            if operators.takes_address(func):
                self.recorder.refuse("the model takes the address of a tensor", UNSEEN_KERNEL, True)
            self.recorder.refuse_read()
        return func(*args, **kwargs)
