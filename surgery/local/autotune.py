"""Choosing each convolution's algorithm by measuring it on the device at hand."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from surgery._device import is_capturing
from surgery.comm.host import first_offer
from surgery.local.algorithms import Algorithm
from surgery.local.convolution import Choice, Piece, directly
from surgery.local.device import describe_device, least_large_work, multiplies_exactly
from surgery.local.kept_weights import Forms, KeptWeights
from surgery.local.saved_timings import load_timings, save_timings
from surgery.local.timing import time_algorithms
from surgery.local.tuning import current_tuning

_Tensors = tuple[Sequence[Tensor], Tensor, Tensor | None]


class Autotuner:
    """The chooser of one model.

    Args:
        seconds: How long it may measure in all.
        choices: Gets a line for each kind of convolution.
    """

    def __init__(self, seconds: float, path: Path | None, kept: KeptWeights, choices: dict[str, str]) -> None:
        self.seconds_left, self.path, self.kept, self.choices = seconds, path, kept, choices
        self._saved = {} if path is None else load_timings(path)
        self._options = f"{seconds} {path}"
        self._chosen: dict[tuple[object, ...], str] = {}

    def __call__(
        self, pieces: Sequence[Piece], parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None
    ) -> Sequence[Choice]:
        if not all(map(_has_values, (*parts, weight))) or not _are_alike(parts[0], weight, bias):
            return directly(pieces, parts, weight, bias)
        forms, tensors = self.kept.forms_of(weight), (parts, weight, bias)
        chosen = [piece.algorithms[self._choose(piece, tensors, forms is not None)] for piece in pieces]
        return [(each, self._weight_for(piece, each, weight, forms)) for piece, each in zip(pieces, chosen)]

    def _weight_for(
        self, piece: Piece, algorithm: Algorithm, weight: Tensor, forms: Forms | None
    ) -> Callable[[], Tensor]:
        def make() -> Tensor:
            return algorithm.prepare(piece.folded(weight))

        key = piece.folding, algorithm.weight_form
        return make if forms is None or key == (None, None) else partial(self.kept.get, forms, key, make)

    def _choose(self, piece: Piece, tensors: _Tensors, keeps_weight: bool) -> str:
        device, wanted = piece.conv.device, current_tuning().algorithm
        if wanted == "auto" and piece.work < least_large_work(device):
            return "torch"
        is_channels_last = max(tensors[0], key=Tensor.numel).stride(piece.conv.first_spatial - 1) == 1
        state = _ambient_state(device), is_channels_last, keeps_weight
        if (name := self._chosen.get((piece.kind, state))) is None:
            if wanted == "auto" and is_capturing(device):
                return "torch"
            name = self._chosen[piece.kind, state] = self._decide(
                piece, tensors, is_channels_last, keeps_weight
            )
        return name

    def _decide(self, piece: Piece, tensors: _Tensors, is_channels_last: bool, keeps_weight: bool) -> str:
        names = [name for name, algorithm in piece.algorithms.items() if algorithm.serves()]
        label, wanted = _label(piece), current_tuning().algorithm
        if wanted != "auto":
            self.choices[label] = wanted if wanted in names else f"torch, since {wanted} does not suit it"
            return str(wanted) if wanted in names else "torch"
        label += ", channels-last input" * is_channels_last + ", weight kept" * keeps_weight
        signature = f"{describe_device(piece.conv.device)}: {label}"
        may_measure = not torch.are_deterministic_algorithms_enabled()

        def offer() -> str:
            if signature in self._saved or not may_measure:
                return json.dumps(self._saved.get(signature, {}))
            start = time.monotonic()
            found = time_algorithms(piece, names, tensors, keeps_weight, start + self.seconds_left)
            self.seconds_left -= time.monotonic() - start
            return json.dumps(found if self.seconds_left > 0 else {})

        # Ranks that repeat each other's work must round alike, or their results would differ.
        agreed = json.loads(
            first_offer(f"fast_conv {self._options} {may_measure} {names} {signature}", offer)
        )
        if self.path is not None and agreed and signature not in self._saved:
            save_timings(self.path, {signature: agreed})
        timings = {name: agreed[name] for name in names if name in agreed}
        best = min(timings, key=timings.__getitem__, default="torch")
        self.choices[label] = _verdict(best, timings, may_measure)
        return best


def _verdict(best: str, timings: dict[str, float], may_measure: bool) -> str:
    if not timings:
        return f"torch, not measured: {'max_seconds ran out' if may_measure else 'deterministic mode'}"
    if best == "torch" or "torch" not in timings:
        return best
    return f"{best}, {timings['torch'] / timings[best]:.1f}x torch's speed"


def _label(piece: Piece) -> str:
    def joined(sizes: Iterable[int]) -> str:
        return "x".join(map(str, sizes))

    conv, device = piece.conv, piece.conv.device.type
    dtype = (
        f"autocast {torch.get_autocast_dtype(device)}" if torch.is_autocast_enabled(device) else conv.dtype
    )
    options = {"stride": conv.stride, "dilation": conv.dilation, "groups": [conv.groups]}
    words = [
        f"{piece.x.shape[conv.first_spatial - 1]} -> {conv.out_channels} channels",
        f"kernel {joined(conv.kernel)}",
        *(f"{name} {joined(sizes)}" for name, sizes in options.items() if max(sizes) > 1),
        f"output up to {joined(piece.size_class)}",
        str(dtype).replace("torch.", ""),
    ]
    return ", ".join(words)


def _ambient_state(device: torch.device) -> tuple[object, ...]:
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return autocast, multiplies_exactly(device), torch.are_deterministic_algorithms_enabled()


def _has_values(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta


def _are_alike(x: Tensor, *weights: Tensor | None) -> bool:
    """If they are not, torch's kernel raises its own error."""
    casts = torch.is_autocast_enabled(x.device.type)
    return all(w is None or (w.device == x.device and (casts or w.dtype == x.dtype)) for w in weights)
