"""What steers a call besides its arguments: the thread's modes, torch's settings and the generators."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from surgery._device import current_device, default_generators
from surgery._rng import set_state, state_of
from surgery._torch.seeds import pending_seed
from surgery.comm.generators import generator_classes

#: The state of each generator, and of the global ones by name. An accelerator's may be a seed.
States = dict[Any, bytes | int]


def _flag(owner: Any, name: str) -> tuple[Any, Any]:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


#: A getter and a setter for each. Of torch's two ways to ask for TF32, the older sets the newer too.
_SETTINGS: list[tuple[Any, Any]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _flag(torch.backends.cudnn, "allow_tf32"),
    _flag(torch.backends.cuda.matmul, "fp32_precision"),
    _flag(torch.backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    _flag(torch.backends.cudnn, "enabled"),
    _flag(torch.backends.cudnn, "benchmark"),
    _flag(torch.backends.cudnn, "deterministic"),
    (
        lambda: (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    *(
        (
            getattr(torch.backends.cuda, f"{name}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{name}_sdp"),
        )
        for name in ("flash", "mem_efficient", "cudnn", "math")
    ),
]


class Modes(NamedTuple):
    grad: bool
    inference: bool
    #: By device type, the dtype, or None if autocast is off.
    autocast: dict[str, torch.dtype | None]
    settings: list[Any]

    @staticmethod
    def current(device_type: str) -> "Modes":
        autocast = {kind: _autocast(kind) for kind in ("cpu", device_type)}
        settings = [_read(getter) for getter, _ in _SETTINGS]
        return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, settings)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast.items():
                if dtype != _autocast(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield

    def adopt_settings(self) -> None:
        """These are the whole process's."""
        for (getter, setter), value in zip(_SETTINGS, self.settings):
            if value is not None and value != _read(getter):
                setter(value)


def _autocast(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _read(getter: Any) -> Any:
    with suppress(RuntimeError):  # the older way refuses to tell what the newer has set
        return getter()
    return None


class _Unstarted:
    """The generator of an accelerator that only the ranks use. Starting it here would cost its memory."""

    mark: Any = object()
    state: bytes | int = 0

    @classmethod
    def read(cls) -> bytes | int:
        mark, seed = pending_seed()
        if mark is not cls.mark:
            cls.mark, cls.state = mark, seed
        return cls.state


def random_states(device_type: str) -> States:
    return {
        name: _Unstarted.read() if x is None else state_of(x) for name, x in _sources(device_type).items()
    }


def adopt_random_states(states: States, device_type: str) -> None:
    sources = _sources(device_type)
    for name in states.keys() & sources.keys():
        state = states[name]
        if sources[name] is None:
            _Unstarted.state = state
        elif isinstance(state, int):
            torch.get_device_module(device_type).manual_seed_all(state)
        else:
            set_state(sources[name], state)


def _sources(device_type: str) -> dict[str, Any]:
    generator_classes()  # which loads NumPy's
    sources: dict[str, Any] = {"torch": torch.default_generator, "python": random}
    if numpy := sys.modules.get("numpy.random"):
        sources["numpy"] = numpy
    if device_type != "cpu":
        is_started = torch.get_device_module(device_type).is_initialized()
        sources["device"] = default_generators([current_device(device_type)])[-1] if is_started else None
    return sources
