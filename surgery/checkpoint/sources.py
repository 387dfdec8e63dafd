"""Tensors that are in files, or are made of such. Any part of one can be read without the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surgery._torch import TorchDispatchMode, written_tensors
from surgery.checkpoint.state import DTYPES, listed
from surgery.comm.intervals import overlap, total_length
from surgery.sharding.boxes import boxes, held_spans
from surgery.sharding.layout import Layout

aten = torch.ops.aten

#: A tensor to fill, and the slices of a source that go into it.
Request = tuple[Tensor, tuple[slice, ...]]
#: Turns named tensors into others, such as each expert's weight into one stack.
Convert = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


@dataclass(frozen=True, eq=False)
class Source(ABC):
    #: For messages: the key in the checkpoint.
    name: str
    shape: tuple[int, ...]
    #: As safetensors spells it, such as BF16 or I8.
    dtype: str

    @property
    def is_integral(self) -> bool:
        return self.dtype.startswith(("I", "U", "BOOL"))

    @abstractmethod
    def fill(self, requests: Sequence[Request]) -> None:
        """There is at least one request, and none is empty."""

    @abstractmethod
    def origins(self) -> list[tuple[Path, str]]:
        """The files and keys that the values come from."""

    def read(self, layouts: Sequence[Layout], dtype: torch.dtype, device: torch.device) -> Tensor:
        """This rank's local shard under ``layouts``."""
        held = held_spans(self.shape, layouts)
        part = torch.empty([*map(total_length, held)], dtype=dtype, device=device)
        if part.numel():
            self.fill([(part[box.local], box.full) for box in boxes(held).values()])
        return part


@dataclass(frozen=True, eq=False)
class _Derived(Source):
    parts: Sequence[Source]

    def origins(self) -> list[tuple[Path, str]]:
        return [origin for part in self.parts for origin in part.origins()]


@dataclass(frozen=True, eq=False)
class _Joined(_Derived):
    """Its parts, concatenated along ``dim``."""

    dim: int

    def fill(self, requests: Sequence[Request]) -> None:
        dim = self.dim
        for part, origin in zip(self.parts, accumulate((x.shape[dim] for x in self.parts), initial=0)):
            own = []
            for target, box in requests:
                start, stop = overlap((box[dim].start, box[dim].stop), (origin, origin + part.shape[dim]))
                if start < stop:
                    within = (*box[:dim], slice(start - origin, stop - origin), *box[dim + 1 :])
                    own.append((target.narrow(dim, start - box[dim].start, stop - start), within))
            if own:
                part.fill(own)


@dataclass(frozen=True, eq=False)
class _Window(_Derived):
    """A box of its one part, from ``corner``, with the dims in any order and others of size 1 between."""

    corner: Sequence[int]
    #: By the part's dim, the own one that runs along it.
    dims: Mapping[int, int]

    def fill(self, requests: Sequence[Request]) -> None:
        self.parts[0].fill([self._translated(*request) for request in requests])

    def _translated(self, target: Tensor, box: tuple[slice, ...]) -> Request:
        within, strides = [], []
        for dim, start in enumerate(self.corner):
            side = box[self.dims[dim]] if dim in self.dims else slice(0, 1)
            within.append(slice(start + side.start, start + side.stop))
            strides.append(target.stride(self.dims[dim]) if dim in self.dims else 1)
        return target.as_strided([side.stop - side.start for side in within], strides), tuple(within)


@dataclass(frozen=True, eq=False)
class _Computed(_Derived):
    """The result ``key`` of a conversion that needs its inputs whole."""

    inputs: Sequence[str]
    convert: Convert
    key: str

    def fill(self, requests: Sequence[Request]) -> None:
        whole = (part.read((), _dtype_of(part), torch.device("cpu")) for part in self.parts)
        values = self.convert(dict(zip(self.inputs, whole)))[self.key]
        for target, box in requests:
            target.copy_(values[box])


def converted(convert: Convert, inputs: Mapping[str, Source]) -> dict[str, Source]:
    """The results of ``convert``, which is tried on meta tensors to see where their values would come from.

    If it only joins, splits and transposes, a part of a result needs only parts of the inputs.
    """
    blanks = {key: torch.empty(x.shape, dtype=_dtype_of(x), device="meta") for key, x in inputs.items()}
    name = listed([source.name for source in inputs.values()])
    try:
        with _Tracer(name, {blanks[key]: source for key, source in inputs.items()}) as tracer:
            results = convert(blanks)
    except (RuntimeError, ValueError, LookupError) as error:
        raise ValueError(f"the checkpoint's {name} can't be converted for the model: {error}") from error
    return {
        key: tracer.source_of(x)
        or _Computed(name, tuple(x.shape), DTYPES[x.dtype], [*inputs.values()], [*inputs], convert, key)
        for key, x in results.items()
    }


class _Tracer(TorchDispatchMode):
    """Knows what each allocation holds. A view needs no rule: its strides tell which part it shows."""

    def __init__(self, name: str, inputs: Mapping[Tensor, Source]) -> None:
        super().__init__()
        self._name = name
        self._contents = {x.untyped_storage(): (x.stride(), source) for x, source in inputs.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if func is aten.cat.default:
            self._join(result, *args, **kwargs)
        elif func is aten.stack.default:
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            self._join(result, [x.unsqueeze(dim) for x in args[0]], dim)
        elif func is aten.clone.default:
            self._join(result, args[:1])
        else:
            for x in written_tensors(func, args, kwargs):
                self._contents.pop(x.untyped_storage(), None)
        return result

    def _join(self, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
        parts = [part for x in tensors if x.ndim == result.ndim and (part := self.source_of(x))]
        if result.ndim and len(parts) == len(tensors):
            joined = _Joined(self._name, tuple(result.shape), DTYPES[result.dtype], parts, dim % result.ndim)
            self._contents[result.untyped_storage()] = result.stride(), joined

    def source_of(self, view: Tensor) -> Source | None:
        if view.untyped_storage() not in self._contents or not view.numel():
            return None
        strides, base = self._contents[view.untyped_storage()]
        by_stride = {stride: dim for dim, stride in enumerate(strides) if base.shape[dim] > 1}
        corner = [view.storage_offset() // stride % size for stride, size in zip(strides, base.shape)]
        dims: dict[int, int] = {}
        for own, (size, stride) in enumerate(zip(view.shape, view.stride())):
            if size > 1:
                dim = by_stride.pop(stride, None)
                if dim is None or corner[dim] + size > base.shape[dim]:
                    return None
                dims[dim] = own
        if DTYPES.get(view.dtype) != base.dtype:
            return None
        return _Window(self._name, tuple(view.shape), base.dtype, [base], corner, dims)


def _dtype_of(source: Source) -> torch.dtype:
    for dtype, name in DTYPES.items():
        if name == source.dtype:
            return dtype
    raise TypeError(f"{source.name} is of {source.dtype}, which can't be converted for the model")
