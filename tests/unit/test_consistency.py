"""What a consistency check costs, against a backend that echoes."""

import sys
from types import SimpleNamespace

import pytest
import torch

from surgery.comm import consistency, host
from surgery.comm.group import Group


class Echo:
    """Every rank answers as this one, except for the RNG state of the others if ``reseeded``."""

    def __init__(self, reseeded):
        self.reseeded, self.calls = reseeded, 0

    def alltoall_base(self, inbox, outbox, *_):
        inbox.copy_(outbox).view(torch.int64).view(-1, host._WIDTH)[1:, 8] += self.reseeded
        return self.done()

    def done(self, *_):
        self.calls += 1
        return SimpleNamespace(wait=bool)

    broadcast = done


def lines_run(function):
    lines = []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return len(lines)


@pytest.mark.parametrize("reseeded", [False, True])
def test_a_check_runs_the_same_python_on_4_and_on_512_ranks(reseeded, monkeypatch):
    backend, x = Echo(reseeded), torch.ones(2)
    monkeypatch.setattr(consistency, "has_peers", lambda: True)
    monkeypatch.setattr(host, "job_timeout", lambda: torch.distributed.default_pg_timeout)
    monkeypatch.setattr(host.HostGroup, "_connect", lambda _: backend)

    def lines_on(size):
        group = Group(tuple(range(size)), 0)

        def check():
            with consistency.consistency_check("forward", ((x,), {}), group, None):
                pass

        check()
        backend.calls = 0
        return lines_run(check), backend.calls

    assert lines_on(4) == lines_on(512)
    assert backend.calls == 1 + reseeded
