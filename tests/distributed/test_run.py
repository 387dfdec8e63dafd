"""``surgery.run`` and warm ranks."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from support.serving import have_ended
from torch import nn

import surgery
from surgery.launch.pool import open_pool


def test_closures_local_classes_and_local_passes():
    factor = 3

    class Scale(nn.Module):
        def forward(self, x):
            return factor * x

    @surgery.register_pass("relu_to_scale")
    @dataclass(frozen=True)
    class ReluToScale(surgery.Pass):
        def plan(self, plan):
            for path in plan.find(nn.ReLU):
                plan.replace(path, Scale())

    model = nn.Sequential(nn.ReLU())

    def job(offset):
        total = surgery.apply_passes(model, ["relu_to_scale"])(torch.tensor(dist.get_rank() + offset))
        dist.all_reduce(total)
        return dist.get_rank(), total.item()

    assert surgery.run(job, 10, world_size=3) == [(0, 99), (1, 99), (2, 99)]
    assert type(model[0]) is nn.ReLU


def test_a_class_that_comes_back_is_unchanged():
    @dataclass
    class Result:
        rank: int

        def scaled(self):
            return factor * self.rank

    factor = 2
    results = surgery.run(lambda: Result(dist.get_rank()), world_size=2)
    factor = 5
    assert results == [Result(0), Result(1)] and results[1].scaled() == 5


def test_ranks_start_from_the_callers_state(tmp_path, monkeypatch, capsys):
    (tmp_path / "written_just_now.py").write_text("ANSWER = 42\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def job():
        print("hello from", dist.get_rank())
        return (
            torch.rand(1).item(),
            torch.is_grad_enabled(),
            os.getcwd(),
            __import__("written_just_now").ANSWER,
        )

    with torch.no_grad():
        results = surgery.run(job, world_size=2)
    assert results == [(torch.rand(1).item(), False, os.getcwd(), 42)] * 2
    assert sorted(capsys.readouterr().out.splitlines()) == ["hello from 0", "hello from 1"]
    assert surgery.run(torch.is_grad_enabled, world_size=2) == [True, True]


def test_an_error_on_all_ranks_is_shown_once_and_leaves_them_warm():
    def divide():
        return 1 / 0

    before = surgery.run(os.getpid, world_size=2)
    with pytest.raises(surgery.RankError, match=r"(?s)^ranks 0, 1: Traceback.*1 / 0.*ZeroDivision") as caught:
        surgery.run(divide, world_size=2)
    assert caught.value.failures.keys() == {0, 1}
    assert surgery.run(os.getpid, world_size=2) == before


def test_what_cant_be_run_or_sent():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"can't be sent to the ranks.*lock"):
        surgery.run(lambda: lock.locked(), world_size=2)
    with pytest.raises(surgery.RankError, match="the result can't be sent back"):
        surgery.run(lambda: threading.Lock(), world_size=1)
    with pytest.raises(TypeError, match="expected a function"):
        surgery.run("job")
    for size in 0, "2", 2.0, True:
        with pytest.raises(ValueError, match="world_size must be a whole number"):
            surgery.run(print, world_size=size)


def test_a_rank_that_dies_is_named():
    with surgery.RankPool(1), pytest.raises(surgery.RankError, match=r"rank 0: .* died \(exit status 7\)"):
        surgery.run(lambda: os._exit(7))


def test_opening_a_pool_closes_the_one_before_but_not_one_in_a_block(pool):
    surgery.RankPool(1).open()
    second = surgery.RankPool(2).open()
    assert open_pool() is second
    second.close()
    assert open_pool() is pool


SCRIPT = """
import os, signal, subprocess, time
import surgery

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

def wait():
    print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid, flush=True)
    time.sleep(100)

for size in 2, 1:
    try:
        surgery.run(wait, world_size=size)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
"""


def test_no_process_outlives_an_interrupt_or_its_parent(tmp_path):
    (script := tmp_path / "without_a_main_guard.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            pids = [int(pid) for _ in range(2) for pid in parent.stdout.readline().split()]
            parent.send_signal(signal.SIGINT)
            assert parent.stdout.readline() == "interrupted\n"
            assert len(pids) == 4 and have_ended(pids)
            pids = [int(pid) for pid in parent.stdout.readline().split()]
        finally:
            parent.kill()
    assert len(pids) == 2 and have_ended(pids)
