"""Comparing the ranks' weights: in a model's first call, and again when one has written to them.

By then they have been loaded and are on their device. Ranks that built a model from different seeds may still
load the same checkpoint after the passes, so ``apply_passes`` is too early.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from surgery._torch import without_any_torch_function
from surgery._torch.bulk import parameters_of, write_counts
from surgery._torch.memory import has_own_memory
from surgery.comm.comparison import check_alike
from surgery.comm.descriptions import Values, local_shard, sample, weight_values
from surgery.comm.fingerprints import Entries
from surgery.comm.group import Ranks
from surgery.comm.host import Topic, gather_bytes
from surgery.comm.world import has_peers, settings

_ADVICE = (
    "Every rank needs the same weights: load the same checkpoint on all, or call torch.manual_seed with one "
    "seed before building the model. surgery.init(check_values=False) turns this check off."
)

#: Weights that change before each call, as offloaded ones do, are compared this many times in a row.
_MOST_IN_A_ROW = 2
_SAMPLES = 256


class _Source(NamedTuple):
    """The whole values that a rank took its shard from. They count for as long as all have their shards."""

    #: By the path inside the weight, which is empty for a plain one.
    parts: Entries
    sample: Tensor


_sources: WeakKeyDictionary[nn.Module, dict[str, _Source]] = WeakKeyDictionary()


class WeightWatch:
    """Tells when the weights of one model are due to be compared. It runs no Python for each of them."""

    def __init__(self) -> None:
        #: Whether autograd has been on in a call since the last change. The next is then taken for an
        #: optimizer's step, which may magnify the rounding in a gradient and comes too often to wait for.
        self._is_trained = False
        self._stamp: int | None = None
        self._changes_in_a_row = 0
        self._is_due = self._is_new = True

    def is_due(self, modules: Sequence[nn.Module]) -> bool:
        with without_any_torch_function():
            weights = parameters_of(modules)
            counts = write_counts(list(filterfalse(torch.is_inference, weights)))
        before, self._stamp = self._stamp, hash((*map(id, weights), *counts))
        if before in (None, self._stamp):
            self._changes_in_a_row = 0
        else:
            self._changes_in_a_row += 1
            self._is_due |= not self._is_trained and self._changes_in_a_row <= _MOST_IN_A_ROW
            self._is_trained = False
        self._is_trained |= torch.is_grad_enabled()
        return self._is_due

    def compare(self, model: nn.Module, ranks: Ranks, exactly: bool) -> None:
        # After the first call, a module's plain attributes may hold what a call has left on this rank only.
        entries = {**weight_values(model, not exactly, self._is_new), **_source_values(model, ranks)}
        self._is_due = True
        check_alike(entries, ranks, advice=_ADVICE, exactly=exactly, if_present=True)
        self._is_due = self._is_new = False
        for module in model.modules():
            _sources.pop(module, None)


def compare_parameters(model: nn.Module, ranks: Ranks) -> None:
    """For replicas, whose buffers follow their own data."""
    if has_peers() and settings().check_values:
        values = Values(samples=not settings().debug)
        for name, weight in model.named_parameters():
            values.add(f"the values of {name}", weight)
        entries = {**values.read(), **_source_values(model, ranks)}
        check_alike(entries, ranks, advice=_ADVICE, exactly=settings().debug, if_present=True)


@contextmanager
def splitting(weights: Iterable[tuple[nn.Module, str]]) -> Iterator[None]:
    """Goes round the split of these weights, after which no two ranks hold the same values to compare."""
    wanted = has_peers() and settings().check_values
    wholes = {
        (module, name): Values(samples=True).add("", getattr(module, name)).read()
        for module, name in (weights if wanted else ())
    }
    yield
    for (module, name), parts in wholes.items():
        known = _sources.setdefault(module, {})
        if name in known and any(x and x.shard for x in parts.values()):  # a second pass splits it further
            parts = known[name].parts
        if (kept := _sample(getattr(module, name))) is not None:
            known[name] = _Source(parts, kept)


def _source_values(model: nn.Module, ranks: Ranks) -> Entries:
    found, replaced = {}, []
    for path, module in model.named_modules():
        for name, source in _sources.get(module, {}).items():
            found[key := f"{path}.{name}".lstrip(".")] = source.parts
            # Loading a checkpoint changes the shard. A move to a device, or a cast, does not.
            now = _sample(getattr(module, name, None))
            if now is None or not torch.equal(now, source.sample.to(now.dtype)):
                replaced.append(key)
    lists = set(gather_bytes(Topic.TEXT, json.dumps(replaced).encode(), ranks))
    stale = set().union(*map(json.loads, lists))
    return {
        f"the values of {key}{part} that each took its shard from": x
        for key, parts in found.items()
        if key not in stale
        for part, x in parts.items()
    }


def _sample(weight: Tensor | None) -> Tensor | None:
    with without_any_torch_function():
        x, _ = local_shard(weight)
        return (
            sample(x, _SAMPLES).cpu()
            if isinstance(x, Tensor) and has_own_memory(x) and not x.is_meta
            else None
        )
