"""Choosing each convolution's algorithm by measuring it on the device at hand."""

import json
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from surgery._device import is_capturing
from surgery._torch import saved_tensor_hooks, without_dispatch_modes
from surgery.comm.functional import is_recording
from surgery.comm.host import first_offer
from surgery.local.convolution import Choice, Piece, directly
from surgery.local.device import describe_device, least_large_work, multiplies_exactly
from surgery.local.kept_weights import KeptWeights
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
        # A checkpoint must see the same operators again when it recomputes.
        if (
            saved_tensor_hooks()
            or not all(map(_has_values, (*parts, weight)))
            or not _are_alike(parts[0], weight, bias)
        ):
            return directly(pieces, parts, weight, bias)
        rounding, keeps_weight = _rounding(weight.device), self.kept.admits(weight)
        chosen = [
            p.algorithms[self._choose(p, (parts, weight, bias), rounding, keeps_weight)] for p in pieces
        ]
        keys = [(piece.folding, each.weight_form, rounding) for piece, each in zip(pieces, chosen)]
        makers = [partial(piece.prepared, each) for piece, each in zip(pieces, chosen)]
        kept = self.kept.forms(weight, {key: make for key, make in zip(keys, makers) if any(key[:2])})
        return list(zip(chosen, map(kept.get, keys)))

    def _choose(self, piece: Piece, tensors: _Tensors, rounding: str, keeps_weight: bool) -> str:
        device, wanted = piece.conv.device, current_tuning().algorithm
        if wanted == "auto" and piece.work < least_large_work(device):
            return "torch"
        is_channels_last = max(tensors[0], key=Tensor.numel).stride(piece.conv.first_spatial - 1) == 1
        key = (
            piece.kind,
            rounding,
            is_channels_last,
            keeps_weight,
            torch.are_deterministic_algorithms_enabled(),
        )
        if key not in self._chosen:
            if wanted == "auto" and is_capturing(device):
                return "torch"
            with (
                without_dispatch_modes() if is_recording() else nullcontext()
            ):  # trials are not for the graph
                self._chosen[key] = self._decide(piece, tensors, is_channels_last, keeps_weight)
        return self._chosen[key]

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

    conv = piece.conv
    options = {"stride": conv.stride, "dilation": conv.dilation, "groups": [conv.groups]}
    words = [
        f"{piece.x.shape[conv.first_spatial - 1]} -> {conv.out_channels} channels",
        f"kernel {joined(conv.kernel)}",
        *(f"{name} {joined(sizes)}" for name, sizes in options.items() if max(sizes) > 1),
        f"output up to {joined(piece.size_class)}",
        f"{conv.dtype}{_rounding(conv.device)}".replace("torch.", ""),
    ]
    return ", ".join(words)


def _rounding(device: torch.device) -> str:
    """How torch's settings round a product beyond its operands' dtype, as the end of a label."""
    if torch.is_autocast_enabled(device.type):
        return f" under autocast to {torch.get_autocast_dtype(device.type)}"
    return "" if multiplies_exactly(device) else " with reduced precision"


def _has_values(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta


def _are_alike(x: Tensor, *weights: Tensor | None) -> bool:
    """If they are not, torch's kernel raises its own error."""
    casts = torch.is_autocast_enabled(x.device.type)
    return all(w is None or (w.device == x.device and (casts or w.dtype == x.dtype)) for w in weights)
