"""A few numbers for a tensor, from which ranks can tell a real difference from one of rounding.

A tensor is read as 32 rows. Each row gives a checksum, and for floats a sum with random weights too. Rounding
moves such a sum by the same share as the elements, and reordering or other values move it by its own size.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._device import HostCopies
from surgery._digest import bytes_of, digest
from surgery._torch import without_any_torch_function, without_dispatch_modes

_ROWS = 32
#: The most elements that are read at once, which bounds the memory.
_BLOCK = 1 << 22
#: Up to this many elements, a tensor is copied from its device as it is, which is a single kernel.
_SMALL = 1 << 14
#: Anything larger stands for infinity, as in a mask. It would drown the other values in a sum.
_HUGE = 5e8
_LEAST_TOLERANCE = 1e-4


class Fingerprint(NamedTuple):
    """What ranks compare of a value. Equal texts mean equal values."""

    text: str
    #: These may differ by ``tolerance`` times the largest of them, if the forms are equal.
    sums: Sequence[float] = ()
    tolerance: float = 0
    form: str = ""
    #: Whether it holds whole numbers only, as a mask or positions do. Two such values are not rounded apart.
    is_whole: bool = False
    #: Only ranks that hold the same shard of a value compare it.
    shard: str = ""

    def is_like(self, other: "Fingerprint", exactly: bool = False) -> bool:
        if self.text == other.text:
            return True
        if exactly or not self.sums or self.form != other.form or (self.is_whole and other.is_whole):
            return False
        bound = self.tolerance * max(map(abs, chain(self.sums, other.sums)))
        return all(abs(a - b) <= bound for a, b in zip(self.sums, other.sums))


#: By what they are about. None stands for a value that is not at hand on this rank, as an offloaded weight.
Entries = Mapping[str, Fingerprint | None]


class Dense(NamedTuple):
    """A tensor whose elements lie in this rank's memory, or a sample of one that has the given ``form``."""

    tensor: Tensor
    form: str
    shard: str = ""


class Fingerprints:
    """Those of some tensors, beside ones that are ``known``.

    Devices read their tensors when their queue gets there, and only the methods wait for that. Tensors on the
    host are read by the methods, so they must not change meanwhile.
    """

    def __init__(self, tensors: Mapping[str, Dense], known: Entries | None = None) -> None:
        self._known, self._subjects = known or {}, list(tensors)
        self._raw = {key: x for key, x in tensors.items() if x.tensor.is_cpu or x.tensor.numel() <= _SMALL}
        with _unobserved():
            self._sums = _Sums({key: x for key, x in tensors.items() if key not in self._raw})
            self._copies = HostCopies([*(x.tensor for x in self._raw.values()), *self._sums.tensors])
        self._raw = {
            key: x._replace(tensor=copy) for (key, x), copy in zip(self._raw.items(), self._copies.tensors)
        }
        self._sums.tensors = self._copies.tensors[len(self._raw) :]

    def checksum(self) -> int:
        """Equal for ranks that hold the very same values, and much cheaper than ``read``."""
        self._copies.wait()
        with without_any_torch_function():
            checksums = [crc32(bytes_of(x)) for x in self._copies.tensors]
        return digest(repr((self._known, self._subjects, checksums)).encode())

    def read(self) -> Entries:
        self._copies.wait()
        with _unobserved():
            found = _Sums(self._raw).read() | self._sums.read()
        return {**self._known, **{subject: found[subject] for subject in self._subjects}}


class _Sums:
    def __init__(self, tensors: Mapping[str, Dense]) -> None:
        self.tensors: list[Tensor] = []
        #: For each of those, the subjects that its rows belong to.
        self._owners: list[Sequence[str]] = []
        self._blanks: dict[str, Fingerprint] = {}
        alike = defaultdict(list)
        for subject, (x, form, shard) in tensors.items():
            self._blanks[subject] = Fingerprint("", (), _tolerance(x), form, shard=shard)
            for block in _blocks(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.detach()):
                alike[block.shape, block.dtype, block.device].append((subject, block))
        for (shape, _, _), members in alike.items():  # the tensors of a cache share their kernels
            for start in range(0, len(members), step := _BLOCK // shape.numel()):
                subjects, blocks = zip(*members[start : start + step])
                self._owners.append(subjects)
                self.tensors.append(_sums(blocks))

    def read(self) -> dict[str, Fingerprint]:
        rows: dict[str, list[array[int]]] = {subject: [] for subject in self._blanks}
        for subjects, result in zip(self._owners, self.tensors):
            for subject, row in zip(subjects, result.tolist()):
                rows[subject].append(array("q", row))
        return {subject: _filled(blank, rows[subject]) for subject, blank in self._blanks.items()}


@contextmanager
def _unobserved() -> Iterator[None]:
    """This is no part of the model's work, so nothing that records or replays the model may see it."""
    with without_dispatch_modes(), without_any_torch_function(), torch.no_grad():
        yield


def form_of(tensor: Tensor) -> str:
    shape = "[nested]" if tensor.is_nested else list(tensor.shape)
    return f"{str(tensor.dtype).removeprefix('torch.')}{shape}"


def of_number(number: float) -> Fingerprint:
    """Python computes in double precision, but the number may come from a float32 tensor."""
    return Fingerprint(repr(number), [number] * (abs(number) < float("inf")), 1e-5, "float")


def _tolerance(x: Tensor) -> float:
    if not (x.is_floating_point() or x.is_complex()):
        return 0
    return max(min(x.numel(), 4) * torch.finfo(x.dtype).eps, _LEAST_TOLERANCE)


def _blocks(x: Tensor) -> Iterator[Tensor]:
    """Views that depend on the shape only, since ranks may hold the same values with other strides."""
    if x.numel() > _BLOCK:
        for part in x.split(step) if (step := _BLOCK // x[0].numel()) else x.unbind():
            yield from _blocks(part)
    elif x.numel():
        yield x


def _sums(blocks: Sequence[Tensor]) -> Tensor:
    """For each block: the rows' checksums. For floats, then the bytes of three more numbers for each row."""
    first, size = blocks[0], blocks[0].numel()
    length, is_float = -(-size // _ROWS), first.is_floating_point()
    allocate: Any = first.new_zeros if size % _ROWS else first.new_empty
    flat = allocate((len(blocks), _ROWS * length), dtype=torch.float32 if is_float else torch.int64)
    flat[:, :size].view(len(blocks), *first.shape).copy_(torch.stack(list(blocks)) if blocks[1:] else first)
    x = flat.view(len(blocks), _ROWS, length)
    integers, floats = (w.as_strided((_ROWS, length), (1, 1)) for w in _weights(x.device))
    if not is_float:
        return x.mul_(integers).sum(-1)
    huge = F.hardshrink(x.nan_to_num_(2 * _HUGE), _HUGE)
    x.sub_(huge)
    sums = (x * floats).sum(-1), x.frac().norm(1, -1), huge.sign_().sum(-1)
    checksums = (x.add_(huge, alpha=_HUGE).view(torch.int32) * integers).sum(-1)
    return torch.cat([checksums, *(part.view(torch.int64) for part in sums)], -1)


@cache
def _weights(device: torch.device) -> tuple[Tensor, Tensor]:
    """Odd integers, and floats of either sign that are never near zero. Each row starts one further on."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(1 << 30, (_BLOCK // _ROWS + _ROWS,), generator=generator, device="cpu")
    spread = drawn.float() / (1 << 30) - 0.5
    return (2 * drawn + 1).to(device), (spread + 0.5 - (spread < 0).float()).to(device)


def _filled(blank: Fingerprint, rows: Sequence["array[int]"]) -> Fingerprint:
    text = f"{blank.form} with the checksum {digest(b''.join(row[:_ROWS].tobytes() for row in rows)):014x}"
    floats = [array("f", row[_ROWS:].tobytes()) for row in rows]
    sums, fractions, signs = (
        list(chain.from_iterable(row[start : start + _ROWS] for row in floats))
        for start in range(0, 3 * _ROWS, _ROWS)
    )
    form = f"{blank.form} {digest(array('q', map(int, signs)).tobytes())}"
    return blank._replace(text=text, sums=sums, form=form, is_whole=not any(fractions))
