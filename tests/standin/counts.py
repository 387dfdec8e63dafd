"""What a call asks of the device."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

_NOT_CALLERS = tuple(str(Path(file).parent) for file in (torch.__file__, __file__))
_open = []
launched = Counter()


@dataclass
class Counts:
    #: What made the host wait for the device's queue, by operator and source line.
    blocking_copies: Counter = field(default_factory=Counter)
    #: By operator. Views and allocations launch none.
    kernels: Counter = field(default_factory=Counter)
    #: The calls of the device's backend, by name. A batch of sends and receives is one.
    collectives: Counter = field(default_factory=Counter)
    #: The tensors that should have been float64 and are float32, by source line.
    lost_float64: Counter = field(default_factory=Counter)
    #: The threads that launched kernels.
    threads: set = field(default_factory=set)


@contextmanager
def counting():
    """Gives the ``Counts`` of the block, on all threads."""
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open.pop()


def count_blocking_copy(name):
    for counts in _open:
        counts.blocking_copies[f"{name} at {_source_line()}"] += 1


def count_kernel(name):
    launched["kernels"] += 1
    for counts in _open:
        counts.kernels[name] += 1
        counts.threads.add(threading.get_ident())


def count_collective(name):
    for counts in _open:
        counts.collectives[name] += 1


def count_lost_float64():
    for counts in _open:
        counts.lost_float64[_source_line()] += 1


def _source_line():
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "a backward formula of torch's"
