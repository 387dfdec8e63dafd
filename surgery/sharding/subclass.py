"""The tensor subclasses. They only hold data: ``dispatch`` gives them their behaviour.

Each has the shape and strides of the one-device tensor. These and the placement are the same on every rank,
and so is each decision made from them.
"""

import copy
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from surgery._torch import (
    TorchDispatchMode,
    forbid_writes,
    make_wrapper,
    new_wrapper,
    without_any_torch_function,
)
from surgery._torch.compiler import Flatten, is_tracing, refuse_to_cache, uncompiled
from surgery._torch.higher_order import Capturable
from surgery._torch.subclasses import is_foreign
from surgery.comm.group import Group, Role
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.memory import LazyShard, Memory
from surgery.sharding.spec import Inner, Spec

T = TypeVar("T", bound="DistributedTensor")


class Proxy(Tensor):
    """Stands for a tensor that is elsewhere or not there yet. It sees an operation before the rules do."""

    __tensor_flatten__ = Flatten()

    @uncompiled
    def as_subclass(self, cls: Any) -> Any:
        """Torch's own would not tell the proxy."""
        return self.__torch_function__(as_subclass, (type(self),), (self, cls))


class Link(torch.autograd.Function):
    """Gives a proxy's values its place in autograd's graph. They come in a list, so as to be no input."""

    @staticmethod
    def forward(ctx: Any, proxy: Tensor, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def as_subclass(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    return tensor.as_subclass(cls)


class DistributedTensor(Capturable):
    """A tensor whose values are not at its own address. Whatever needs them there gathers or raises."""

    spec: Spec
    memory: Memory
    __tensor_flatten__ = Flatten()

    @property
    def context(self) -> Context:
        return self.spec.context

    @uncompiled
    def full_tensor(self) -> Tensor:
        """The values, as a plain tensor. Every rank must ask."""
        full: Tensor = self.__torch_function__(DistributedTensor.full_tensor, (), (self,))
        return full

    @uncompiled
    def as_subclass(self, cls: Any) -> Any:
        """A view that is still distributed, and an instance of ``cls``."""
        cls = cls.foreign_class if issubclass(cls, ForeignView) else cls
        with without_any_torch_function():
            if not is_foreign(cls):
                return torch.ops.aten.alias.default(self)
            with _Viewing(_view_class(cls)):
                view = torch.ops.aten.alias.default(self)
        return view if isinstance(view, ForeignView) else view.as_subclass(cls)

    @uncompiled
    def tolist(self) -> Any:
        return self._gathered("tolist").tolist()

    @uncompiled
    def numpy(self, *, force: bool = False) -> Any:
        array = self._gathered("numpy").numpy(force=force)
        array.flags.writeable = False  # a write could not reach the shards
        return array

    @uncompiled
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._gathered("pickle").detach().__reduce_ex__(protocol)

    @uncompiled
    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    @uncompiled
    def data_ptr(self) -> int:
        raise self.context.error(
            "the memory of a sharded tensor was asked for, but no rank holds all of it. "
            "Name the module in exclude= to give it whole tensors. To save split weights, use "
            "surgery.save_checkpoint, or call surgery.undo first. In place of torch.export, use "
            "surgery.export."
        )

    @uncompiled
    def untyped_storage(self) -> torch.UntypedStorage:
        if not is_tracing():  # the compiler only asks which tensors share one
            self.data_ptr()
        return super().untyped_storage()

    @uncompiled
    def __dlpack__(self, **options: Any) -> Any:
        self.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        """Never communicates, so one rank may print alone."""
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def _gathered(self, operation: str) -> Tensor:
        self.context.record(operation)
        return self.full_tensor()


class _WrittenOut:
    """The attribute ``local`` of a tensor that has none yet, because its shard is lazy."""

    def __get__(self, tensor: Any, owner: type) -> Any:
        if tensor is None:
            return self
        tensor.local, tensor.spec = tensor.lazy_shard.tensor(), tensor.spec.written_out
        del tensor.lazy_shard
        return tensor.local


class ShardedTensor(DistributedTensor):
    """Holds this rank's shard in ``local``, which may be sharded again by a group of a lower level."""

    local: Tensor = _WrittenOut()  # type: ignore[assignment]
    lazy_shard: LazyShard | None = None
    #: Whether it has gone into a compiled graph or come out of one.
    has_crossed = False

    def __new__(cls, moved: Tensor, *, requires_grad: bool) -> Any:
        """For offloading, which calls ``type(weight)(moved, requires_grad=)``. See ``attach``."""
        return nn.Parameter(moved, requires_grad)

    # Torch's own would go through ``__torch_function__``, at ten times the cost.
    shape = property(attrgetter("spec.geometry.shape"))
    dtype = property(attrgetter("spec.geometry.dtype"))
    device = property(attrgetter("spec.device"))

    @property
    def cut(self) -> Layout:
        """``spec.layout``, for eager rules."""
        return self.spec.layout

    @property
    def group(self) -> Group:
        return self.spec.placement.group

    @property
    def is_lazy(self) -> bool:
        """Whether the local shard has not been written out."""
        return self.lazy_shard is not None and bool(self.lazy_shard.given)

    @property
    def parts(self) -> Sequence[Tensor]:
        """Those of the local shard as a lazy view, for reading without a gradient."""
        return (self.lazy_shard and self.lazy_shard.parts) or (self.local,)

    @property
    def is_weight(self) -> bool:
        """Whether it is a parameter or a buffer, which stays split between calls."""
        return self.group.role is Role.STAGE or isinstance(self, nn.Parameter)

    @property
    def placements(self) -> tuple[Layout, ...]:
        """Its layouts, from the outermost in. This and the next are named as in ``DTensor``."""
        return tuple(layouts_of(self))

    @uncompiled
    def to_local(self) -> Tensor:
        """What this rank holds."""
        local: Tensor = self.__torch_function__(ShardedTensor.to_local, (), (self,))
        return local

    def _stable_hash_for_caching(self) -> NoReturn:
        refuse_to_cache()

    @uncompiled
    def __deepcopy__(self, memo: Any) -> Tensor:
        twin: Any = super().__deepcopy__(memo)
        if self.is_weight:
            twin = nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin
            memo[id(self)] = twin
            twin.spec = twin.spec.replace(context=copy.deepcopy(self.context, memo))
        return twin


class PartialTensor(DistributedTensor):
    """A sum over the ranks that is still to be taken. That happens once, when its values are first needed.

    Attributes:
        term: This rank's, until then.
        total: The sum from then on, for which it stands in. After a reduce-scatter it is sharded.
        is_gradient: Whether a backward pass has made it. It then does not own its term, and may be added to
            others of its kind first.
        source: In the ``.grad`` of a weight, what keeps the terms instead, and gives the total.
    """

    term: Tensor | None
    is_gradient = False
    source: Callable[[], Tensor] | None = None

    @cached_property
    def total(self) -> Tensor:
        assert self.source is not None
        return self.source()

    @uncompiled
    def data_ptr(self) -> int:
        return self.detach().data_ptr()  # a view of it is a view of the sum

    @uncompiled
    def untyped_storage(self) -> torch.UntypedStorage:
        return super().untyped_storage() if is_tracing() else self.detach().untyped_storage()

    @uncompiled
    def __dlpack__(self, **options: Any) -> Any:
        return self.detach().__dlpack__(**options)

    def _gathered(self, operation: str) -> Tensor:
        return self.full_tensor()


class ForeignView(DistributedTensor):
    """A view of the distributed tensor ``viewed`` that is an instance of another library's class too.

    Its ``__dict__`` is left to that class, which may copy it from tensor to tensor.
    """

    foreign_class: ClassVar[type[Tensor]]
    viewed: DistributedTensor

    spec = property(attrgetter("viewed.spec"))
    memory = property(attrgetter("viewed.memory"))

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For a method that calls ``type(self)(...)``."""
        return cls.foreign_class(*args, **kwargs)


@cache
def _view_class(cls: type[Tensor]) -> Any:
    return type(cls.__name__, (ForeignView, cls), {"foreign_class": cls, "__slots__": ("viewed",)})


class _Viewing(TorchDispatchMode):
    """Gives the result of a view operator its class below autograd, which then links it to its base."""

    def __init__(self, cls: type[ForeignView]) -> None:
        super().__init__()
        self.cls = cls

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(viewed := func(*args), DistributedTensor):  # a pending sum has been taken
            return viewed
        with torch.inference_mode(viewed.is_inference()):
            view = make_wrapper(self.cls, viewed, viewed.dtype, viewed.device)
        object.__setattr__(view, "viewed", viewed)
        return view


def new_tensor(cls: type[T], spec: Spec, memory: Memory | None = None) -> T:
    tensor: T = new_wrapper(cls, *spec.wrapper_arguments)
    forbid_writes(tensor)
    tensor.spec, tensor.memory = spec, memory or Memory()
    return tensor


def attach(local: Tensor, spec: Spec, memory: Memory | None = None) -> ShardedTensor:
    """The sharded tensor that holds ``local`` as it is. No gradient."""
    tensor: ShardedTensor = new_wrapper(ShardedTensor, *spec.wrapper_arguments)
    forbid_writes(tensor)
    tensor.local, tensor.spec, tensor.memory = local, spec, memory or Memory()
    return tensor


def nesting_of(tensor: Tensor) -> list[Inner]:
    """How any tensor is sharded, from the outermost level in."""
    if not isinstance(tensor, ShardedTensor):
        return []
    own = Inner(tensor.spec.layout, tensor.context, tensor.spec.inner)
    return [own, *nesting_of(tensor.local)] if tensor.group.level else [own]


def layouts_of(tensor: Tensor) -> list[Layout]:
    return [each.layout for each in nesting_of(tensor)]


def fits_inside(tensor: ShardedTensor, group: Group) -> bool:
    """Whether the rules for ``group`` may take ``tensor`` for a plain one."""
    levels = (level for own in nesting_of(tensor) for level in (own, *own.inner))
    return bool(group.level) and all(group.encloses(level.layout.group) for level in levels)
