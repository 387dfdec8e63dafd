"""Calls, inputs and weights in a form that ranks can compare. The keys say what each entry is about."""

import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from numbers import Number
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn

from surgery._digest import digest
from surgery._torch import without_any_torch_function, without_dispatch_modes
from surgery._torch.memory import has_own_memory, inner_tensors, is_sharded_by_torch
from surgery._tree import ATOMS, Attribute, entries
from surgery.comm.fingerprints import Dense, Entries, Fingerprint, Fingerprints, form_of, of_number
from surgery.comm.generators import is_source
from surgery.comm.group import Group

#: Of a larger weight only a sample is read, with at least one element of each row.
_SAMPLE_SIZE = 1 << 16


class Values:
    """Collects what is to be compared. With ``samples``, large tensors are read only in part."""

    def __init__(self, samples: bool = False) -> None:
        self._samples = samples
        self._known: dict[str, Fingerprint | None] = {}
        self._host: dict[str, Dense] = {}
        self._device: dict[str, Dense] = {}
        self._seen: set[int] = set()

    def on_host(self) -> Fingerprints:
        return Fingerprints(self._host, self._known)

    def on_devices(self) -> Fingerprints | None:
        return Fingerprints(self._device) if self._device else None

    def read(self) -> Entries:
        return Fingerprints(self._host | self._device, self._known).read()

    def add(self, subject: str, value: Any, end: str = "") -> "Values":
        """Add ``value`` and all that is inside it. Their paths go between ``subject`` and ``end``."""
        if isinstance(value, Tensor):
            with without_any_torch_function():
                for part, dense in _dense_parts(value):
                    if dense is None:
                        self._known[subject + part + end] = None
                        continue
                    if self._samples and dense.tensor.numel() >= 2 * _SAMPLE_SIZE:
                        dense = dense._replace(
                            tensor=sample(dense.tensor, max(_SAMPLE_SIZE, 2 * len(dense.tensor)))
                        )
                    (self._host if dense.tensor.is_cpu else self._device)[subject + part + end] = dense
        elif isinstance(value, float):
            self._known[subject + end] = of_number(float(value))
        elif (text := _plain_text(value)) is not None:
            self._known[subject + end] = Fingerprint(_shortened(text))
        elif hasattr(type(value), "__array_interface__") and "numpy" in sys.modules:
            self._add_array(subject, sys.modules["numpy"].array(value, order="C"), end)
        elif id(value) not in self._seen and not is_source(value):
            self._seen.add(id(value))
            for index, (key, item) in enumerate(entries(value)):
                step = f".{key.name}" if isinstance(key, Attribute) else f"[{_plain_text(key) or index}]"
                self.add(subject + step, item, end)
        return self

    def _add_array(self, subject: str, array: Any, end: str) -> None:
        try:
            self.add(subject, torch.from_numpy(array), end)
        except (TypeError, ValueError):  # it holds strings or objects
            self._known[subject + end] = Fingerprint(_shortened(str(_plain_text(tuple(array.flat)))))


def call_text(name: str, tensors: Sequence[Tensor], generators: Sequence[Any]) -> str:
    """The method, its inputs' shapes and dtypes, and the modes. With the model, they decide what is sent."""
    grad = torch.is_grad_enabled()
    parts = [
        f"{form_of(tensor)} on {tensor.device.type}{getattr(type(tensor), 'surgery_remark', '')}"
        + " requiring grad" * (grad and tensor.requires_grad)
        for tensor in tensors
    ]
    parts += [
        f"a generator on {x.device.type}" if isinstance(x, torch.Generator) else f"a {type(x).__name__}"
        for x in generators
    ]
    devices = sorted(filter(torch.amp.is_autocast_available, {tensor.device.type for tensor in tensors}))
    casts = (torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device))
    modes = [f"with autograd {'on' if grad else 'off'}", *(f"autocast to {dtype}" for dtype in casts)]
    return f"{name}({', '.join(parts)}) {', '.join(modes)}"


def weight_forms(model: nn.Module) -> dict[str, str]:
    return {
        f"the parameter {name}": "lazy" if nn.parameter.is_lazy(parameter) else form_of(parameter)
        for name, parameter in model.named_parameters()
    }


def weight_values(model: nn.Module, samples: bool, attributes: bool = False) -> Entries:
    """The parameters and buffers. With ``attributes``, also the tensors that modules hold as neither."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for path, module in model.named_modules() if attributes else ():
        prefix = path + "." * bool(path)
        tensors |= {prefix + name: x for name, x in vars(module).items() if isinstance(x, Tensor)}
    values = Values(samples)
    for name, tensor in tensors.items():
        values.add(f"the values of {name}", tensor)
    return values.read()


def mode_texts(model: nn.Module) -> dict[str, str]:
    return {
        f"the mode of {path or 'the model'}": "train" if module.training else "eval"
        for path, module in model.named_modules()
    }


def input_values(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
    values = Values()
    for key, value in *enumerate(args), *kwargs.items():
        values.add(f"argument {key}", value, f" of {name}")
    return values


def sample(x: Tensor, size: int) -> Tensor:
    """About ``size`` evenly spaced elements. The step is odd, so that they are not all in one column."""
    with without_dispatch_modes():
        return x.detach().flatten()[:: x.numel() // size | 1].clone()


def local_shard(tensor: Any) -> tuple[Tensor, str]:
    """What this rank holds of a tensor that passes may have sharded, and which shard that is."""
    places = []
    while isinstance(group := getattr(tensor, "group", None), Group):
        tensor = tensor.local
        places.append((group.level, group.rank, *tensor.shape))
    return tensor, str(places or "")


def _dense_parts(tensor: Tensor) -> Iterator[tuple[str, Dense | None]]:
    x, shard = local_shard(tensor)
    parts: dict[str, Tensor]
    if nn.parameter.is_lazy(x) or x.is_meta or is_sharded_by_torch(x):
        parts = {}
    elif not has_own_memory(x):
        parts = {f".{name}": inner for name, inner in inner_tensors(x).items()}
    elif x.is_nested:
        parts = {f"[{index}]": item for index, item in enumerate(x.detach().unbind())}
    elif x.is_quantized or x.is_mkldnn:
        parts = {"": x.dequantize() if x.is_quantized else x.to_dense()}
    elif x.layout is not torch.strided:
        x = x.detach().to_sparse().coalesce()
        parts = {".indices()": x.indices(), ".values()": x.values()}
    else:
        yield "", Dense(_as_numbers(x), form_of(x), shard)
        return
    if not parts:
        yield "", None
    for name, part in parts.items():
        for rest, dense in _dense_parts(part):
            yield name + rest, dense and dense._replace(shard=shard + dense.shard)


def _as_numbers(x: Tensor) -> Tensor:
    """Few kernels take floats of 8 bits or less. They only store weights, which no rank rounds anew."""
    return x.view(torch.uint8) if x.itemsize == 1 and x.dtype not in (torch.bool, torch.int8) else x


def _plain_text(value: Any) -> str | None:
    """The same on every rank for equal values, if ``value`` is of a kind that has such a text."""
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, (*ATOMS, Number, bytearray, range, PurePath)):
        return repr(value)
    if isinstance(value, slice):
        return f"slice({', '.join(str(_plain_text(x)) for x in (value.start, value.stop, value.step))})"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(str(_plain_text(item)) for item in value))}}}"
    is_flat = type(value) in (list, tuple) and {*map(type, value)} <= {int, bool, str}
    return repr(list(value)) if is_flat else None


def _shortened(text: str) -> str:
    if len(text) <= 200:
        return text
    return f"{text[:60]}... with the checksum {digest(text.encode(errors='replace')):014x}"
