"""``surgery.parallelize`` on a small sampler, against the same sampler in this process."""

import copy
import gc
import inspect
import operator
import os
import pickle
import queue
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import wraps
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file
from support.serving import PASSES, Sampler, Schedule, SizeError, have_ended, rank_processes, seeded
from torch import nn
from torch.testing import assert_close

import surgery
from surgery import RankError, Recipe, parallelize
from surgery.serving import ambient, driver, patches

TWO = ["cpu", "cpu"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def served():
    """It is started by a thread that then ends. No test may make it restart."""
    alone = Sampler()
    with ThreadPoolExecutor(1) as starter:
        fast = starter.submit(parallelize, alone, TWO, Recipe(PASSES), timeout=60).result()
    with fast:
        assert not surgery.report(alone).passes
        yield fast, alone, rank_processes(fast)


@pytest.fixture
def pair(served):
    fast, alone, processes = served
    yield fast, alone
    assert rank_processes(fast) == processes
    assert_alike(fast, alone)


def assert_alike(fast, alone, **options):
    assert_close(seeded(fast, **options), seeded(alone, **options))


def test_the_callers_generators_decide_the_noise_and_are_advanced(pair):
    def story(model):
        generator = torch.Generator().manual_seed(4)
        draws = []
        results = [model(), model(width=5), model(generator=generator), model(generator=generator)]
        results.append(model(callback=lambda *_: draws.append(torch.rand(2))))
        return (
            results,
            draws,
            torch.rand(2),
            torch.rand(2, generator=generator),
            random.random(),
            numpy.random.rand(),
        )

    assert_close(*(seeded(story, model) for model in pair))


def test_an_accelerator_that_is_not_started_here_follows_the_seed():
    torch.manual_seed(5)
    if torch.cuda.is_initialized():
        pytest.skip("it has a generator of its own")
    assert ambient._Unstarted.read() == 5
    ambient._Unstarted.state = b"advanced by a request"
    torch.rand(3)
    assert ambient._Unstarted.read() == b"advanced by a request"
    torch.manual_seed(5)
    assert ambient._Unstarted.read() == 5


def test_the_threads_modes_hold_on_the_ranks(pair):
    fast, alone = pair

    def modes(_):
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        return *flags, torch.backends.cudnn.benchmark, torch.get_default_dtype()

    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad, lambda: torch.autocast("cpu"):
        with mode():
            assert fast.on_ranks(modes) == modes(alone)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert fast.on_ranks(modes) == modes(alone)
    with pytest.raises(RuntimeError, match="no gradient passes"):
        (fast().sum() + torch.ones((), requires_grad=True)).backward()


def test_a_callback_runs_here_once_and_steers_all_ranks(pair):
    def story(model):
        seen = []

        def callback(sampler, step, tensors):
            seen.append(
                (step, os.getpid(), sampler is model, torch.is_grad_enabled(), sampler.net(tensors["x"]))
            )
            sampler._interrupt = step == 2
            if step == 0:
                return {"x": tensors["x"] + 1}
            tensors["x"].mul_(2)
            return None

        with torch.no_grad():
            return model(steps=9, callback=callback), seen

    ours, expected = (seeded(story, model) for model in pair)
    assert len(expected[1]) == 3
    assert_close(ours, expected)


def test_a_generator_is_shared_with_callbacks_and_with_changes(pair):
    def story(model):
        generator, x = torch.Generator().manual_seed(4), torch.zeros(2)

        def sample(sampler, generator, callback):
            return [(torch.rand(2, generator=generator), callback()) for _ in range(2)]

        def draw():
            model.add_noise(x, generator)
            return torch.rand(2, generator=generator)

        model.add_noise(x, generator)
        run = getattr(model, "on_ranks", lambda function, *args: function(model, *args))
        return run(sample, generator, draw), x, torch.rand(2, generator=generator)

    assert_close(*map(story, pair))


def test_writes_that_torch_does_not_count_arrive_too(pair):
    def overwrite(*values):
        values[0].data.add_(1)
        values[1][-1] += 1

    def relay(_, x, array, callback, *others):
        callback(x, array)
        overwrite(x, array)

    x, array, unwritable = torch.zeros(2), numpy.zeros(10**5), torch.tensor(torch.nan).expand(2)
    pair[0].on_ranks(relay, x, array, overwrite, unwritable)
    assert x.tolist() == [2, 2] and array[-1] == 2


def test_a_callback_cannot_change_the_requests_arguments_behind_it(pair):
    options, x = {"scale": 1}, torch.zeros(2)
    for change in lambda: options.update(scale=2), lambda: x.add_(1):
        with pytest.raises(RuntimeError, match="among the arguments of the running request"):
            pair[0].on_ranks(lambda _, callback, *__: callback(), change, options, x)


def test_a_generator_function_stays_one_and_no_subclass_drops_a_gradient(pair):
    fast, _ = pair
    assert fast.on_ranks(lambda _, x: inspect.isgenerator(x) and list(x), (x for x in "ab")) == ["a", "b"]

    class Tagged(torch.Tensor):
        pass

    result = fast.on_ranks(lambda model: (model.net[0].bias * 2).as_subclass(Tagged))
    assert type(result) is Tagged
    with pytest.raises(RuntimeError, match="no gradient passes"):
        result.sum().backward()


def test_a_stopped_rank_keeps_no_request_from_the_others(pair, served, tmp_path):
    def sign(_, x):
        (tmp_path / os.environ["RANK"]).touch()
        return x.sum()

    request, first = pair[0].on_ranks, served[2][0]
    os.kill(first, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        result, deadline = thread.submit(request, sign, torch.ones(2**22)), time.monotonic() + 30
        while not (signed := os.listdir(tmp_path)) and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(first, signal.SIGCONT)
    assert signed == ["1"] and result.result() == 2**22


def test_a_patch_that_the_ranks_lack_is_found(pair, monkeypatch):
    on_ranks = pair[0].on_ranks(patches.patches_around)
    patches.check_patches(*on_ranks)
    for owner, name, patch in [
        (nn.SiLU, "forward", wraps(nn.SiLU.forward)(lambda _, x: x)),
        (nn.GELU, "forward", torch.no_grad()(lambda _, x: x)),
        (nn.Tanh, "forward", copy.copy),
        (Sampler, "scale", lambda _, x: x),
        (nn.functional, "scaled_dot_product_attention", copy.copy),
    ]:
        with monkeypatch.context() as patching, pytest.raises(ValueError, match=f"{name} has been set to"):
            patching.setattr(owner, name, patch)
            patches.check_patches(*on_ranks)
    monkeypatch.setattr(nn.Module, "a_librarys_helper", copy.copy, raising=False)
    patches.check_patches(*on_ranks)


def test_a_callbacks_own_error_comes_back(pair):
    error = KeyError(threading.Lock())  # which can't be pickled

    def callback(*_):
        raise error

    with pytest.raises(KeyError) as caught:
        pair[0](callback=callback)
    assert caught.value is error


def test_arguments_are_changed_as_in_one_process(pair):
    fast, _ = pair
    x, history, tokens = torch.ones(3), [], queue.Queue()
    assert fast.scale(x) is x and x.tolist() == [2, 2, 2]
    fast(history=history)
    assert history == [0, 1, 2]
    fast.on_ranks(lambda _, streamer: streamer.put("token"), tokens)
    assert tokens.get_nowait() == "token" and tokens.empty()


def test_one_progress_bar_and_one_result(pair, capsys, tmp_path):
    fast, _ = pair
    fast(bar=True)
    assert capsys.readouterr().err.count("| 0/3") == 1

    class Telling:
        def __reduce__(self):
            (tmp_path / os.environ["RANK"]).touch()
            return int, ()

    assert fast.on_ranks(lambda _: Telling()) == 0
    assert os.listdir(tmp_path) == ["0"]


def test_tensors_keep_their_form_both_ways(pair):
    big = torch.randn(2, 3, 300, 300).to(memory_format=torch.channels_last)
    sent = [big, big[1, :, ::2], big.bfloat16(), big > 0, torch.empty(0, 3), torch.tensor(1j).conj()]
    sent += [torch.eye(3).to_sparse(), numpy.arange(5)]
    back = pair[0].on_ranks(lambda _, values: copy.deepcopy(values), sent)
    assert_close(back, sent, rtol=0, atol=0)
    assert back[0].stride() == big.stride()


def test_attributes_and_methods(pair):
    fast, alone = pair
    assert fast.net[0].kernel_size == (3, 3, 3) and len(fast.net) == 3 and not hasattr(fast, "absent")
    assert fast.options == alone.options and not callable(fast.schedule) and "schedule" in dir(fast)
    assert_close(fast.net.state_dict(), alone.net.state_dict())
    assert_close(next(fast.net.parameters()) + 0, alone.net[0].weight)
    assert [*inspect.signature(fast.scale).parameters] == ["x"]
    assert fast.on_ranks(lambda model: model) is fast
    assert fast.net.eval().train().training
    assert [entry.name for entry in surgery.report(fast).passes] == ["patch_conv3d"]

    old = fast.schedule
    fast.schedule = Schedule(0.1)
    assert copy.deepcopy(fast.schedule) == Schedule(0.1) and old.rate == 0.5
    assert fast.schedule == Schedule(0.1) and fast.schedule != old and old in {old}
    fast.schedule = old
    with fast.slowed(), alone.slowed():
        assert_alike(fast, alone)
    assert_close(*(seeded(lambda model=model: list(model.stream(2))) for model in pair))


def test_no_change_is_silently_lost(pair):
    fast, _ = pair
    with torch.no_grad():
        for change in (
            lambda: fast.options["shifts"].append(1),
            lambda: fast.options.update(shifts=[]),
            lambda: operator.iadd(fast.options["shifts"], [1]),
            lambda: operator.ior(fast.options, {"shifts": []}),
            lambda: fast.net._non_persistent_buffers_set.difference_update("a"),
            lambda: fast.net[0].weight.data[0].zero_(),
            lambda: next(fast.net.parameters()).requires_grad_(False),
        ):
            with pytest.raises(TypeError, match="would be lost"):
                change()
    assert pickle.loads(pickle.dumps(fast.options))["shifts"].pop() == 0
    with pytest.raises(TypeError, match="would not get threshold"):
        fast.net.__class__.threshold = 0.1
    outputs = []
    with pytest.warns(UserWarning, match="'outputs' does not reach the caller"):
        fast.net.register_forward_hook(lambda *args: outputs.append(args)).remove()


def test_one_rank_saves(pair, tmp_path):
    fast, _ = pair
    fast.save_log(tmp_path / "log")
    assert (tmp_path / "log").read_text() == "saved\n"
    with pytest.raises(RuntimeError, match="save_sample runs on one rank"):
        fast.save_sample(tmp_path / "sample")


def test_a_bad_request_raises_the_models_own_error(pair):
    fast, _ = pair
    with pytest.raises(SizeError, match=r"^the width 1 is too small$") as caught:
        fast(width=1)
    assert caught.value.width == 1 and "raise SizeError(width)" in str(caught.value.__cause__)
    with pytest.raises(TypeError, match="unexpected keyword argument 'depth'"):
        fast(depth=1)
    with pytest.raises(TypeError, match="an argument of Sampler can't be sent"):
        fast(history=[socket, sys._getframe()])
    with pytest.raises(TypeError, match="the result of <lambda> can't be sent"):
        fast.on_ranks(lambda _: sys._getframe())


def test_calls_from_several_threads_queue(pair):
    fast, alone = pair

    def request(width):
        return fast.net(torch.ones(1, 2, 2, 3, width))

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(request, range(2, 14)))
    assert_close(results, [alone.net(torch.ones(1, 2, 2, 3, width)) for width in range(2, 14)])


class Announcing(threading.Event):
    """As ``sys.stderr``, it is set when a request's progress bar appears."""

    def write(self, text):
        self.set()

    def flush(self):
        pass


def test_cancel_and_interrupt_leave_the_ranks_warm(pair, monkeypatch):
    fast, _ = pair
    assert not fast.cancel()
    monkeypatch.setattr(sys, "stderr", has_begun := Announcing())
    errors = {}

    def request(name):
        with pytest.raises(CancelledError) as errors[name]:
            fast(steps=10**9, bar=True)

    running, queued = (threading.Thread(target=request, args=(name,)) for name in ("running", "queued"))
    running.start()
    assert has_begun.wait(30)
    queued.start()
    while not fast.cancel(queued):
        pass
    queued.join()
    assert running.is_alive() and fast.cancel()
    running.join()
    assert [error.type for error in errors.values()] == [CancelledError] * 2

    with pytest.raises(CancelledError):
        fast(steps=10**9, callback=lambda *_: fast.cancel() and None)
    with pytest.raises(KeyboardInterrupt):
        fast(steps=10**9, callback=lambda *_: signal.default_int_handler(signal.SIGINT, None))


def test_ranks_start_again_with_the_changes_or_say_why_not(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_AFTER_ERROR_SECONDS", 0.1)
    alone = seeded(Sampler)
    fast = seeded(parallelize, Sampler, TWO, {"net": ["shard_weights"]}, timeout=60)
    (shift := tmp_path / "shift").write_text("0.25")
    olds = []
    for model in fast, alone:
        olds.append(model.schedule)
        model.schedule = Schedule(0.2)
        model.schedule.rate += 0.1
        assert model.shift_by_file(shift) == "shifted"
        model(callback=lambda sampler, step, _: sampler.shift_by_file(shift) and None)
        model.net.load_state_dict({name: x * 2 for name, x in alone.net.state_dict().items()})
    with pytest.raises(RuntimeError, match="save_log needs whole weights"):
        fast.save_log(tmp_path / "log")
    fast.net.on_ranks(surgery.save_checkpoint, saved := tmp_path / "net.safetensors")
    assert_close(load_file(saved), dict(alone.net.state_dict()))
    assert_close(fast.net[0].weight + 0, alone.net[0].weight)
    saved.unlink()

    stream, first = fast.stream(2), rank_processes(fast)
    with pytest.raises(torch.OutOfMemoryError, match="on this rank"):
        fast(fault="memory")
    assert_alike(fast, alone)
    assert have_ended(first) and not saved.exists()
    fast.schedule, alone.schedule = olds
    assert_alike(fast, alone)
    with pytest.raises(ReferenceError, match="restarted"):
        next(stream)

    second = rank_processes(fast)
    shift.unlink()
    with pytest.raises(RankError, match=r"rank 1: the process died \(exit status 3\)"):
        fast(fault="death")
    assert have_ended(second)
    with pytest.raises(RuntimeError, match="can't be restored: shift_by_file has failed"):
        fast()
    shift.write_text("0.25")
    assert_alike(fast, alone)
    with pytest.raises(RankError, match="rank 0: waits for the caller's print, which all ranks must call"):
        fast.on_ranks(lambda _, callback: os.environ["RANK"] == "0" and callback(), print)
    fast.close()
    with pytest.raises(RuntimeError, match="is closed"):
        fast()


def test_a_save_gives_up_on_a_stopped_rank_and_a_restart_notices_other_weights(tmp_path, monkeypatch):
    (bias := tmp_path / "bias").write_text("1")
    with parallelize(Sampler(), TWO, PASSES, timeout=60) as fast:
        fast.load_bias(bias)
        bias.write_text("2")
        save, processes = fast.save_log, rank_processes(fast)
        os.kill(processes[1], signal.SIGSTOP)
        with monkeypatch.context() as patching, pytest.raises(RankError, match="rank 1: has not come to an"):
            patching.setattr(fast._surgery_handle.owner, "_timeout", 0.1)
            save(tmp_path / "log")
        assert have_ended(processes)
        with pytest.raises(RuntimeError, match="its weights have come out differently"):
            fast()


def test_a_model_that_a_request_has_trained_is_not_restarted():
    class Local(nn.Linear):
        def forward(self, x):
            return self.bias.add_(1).clone(), Output()

    class Output:
        pass

    with torch.no_grad():
        fast = parallelize(Local(2, 2), ["cpu"])
        assert type(fast(None)[1]) is Output and fast.eval() is fast
    (process,) = rank_processes(fast)
    os.kill(process, signal.SIGKILL)
    with pytest.raises(RankError, match="rank 0: the process died"):
        fast(None)
    with pytest.raises(RuntimeError, match="older model: Local has written to its weights"):
        fast(None)


def test_a_rank_that_ignores_a_cancel_is_replaced_and_garbage_leaves_no_process(monkeypatch):
    monkeypatch.setattr(driver, "_AFTER_CANCEL_SECONDS", 0.1)
    x = torch.ones(1, 2, 2, 3, 4)
    fast = parallelize({"net": Sampler().net}, ["cpu"], example=lambda model: model["net"](x))
    first = rank_processes(fast)

    def stubborn(_, callback):
        with suppress(CancelledError):
            callback()
        threading.Event().wait()

    with pytest.raises(CancelledError):
        fast.on_ranks(stubborn, fast.cancel)
    net, second = fast["net"], rank_processes(fast)
    assert have_ended(first)
    fast = None
    gc.collect()
    assert net.training  # a part keeps the ranks
    del net
    gc.collect()
    assert have_ended(second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 0}, "devices must be a whole number"),
        ({"devices": True}, "devices must be a whole number"),
        ({"devices": "all"}, "a count or a list"),
        ({"devices": []}, "number of devices"),
        ({"devices": [-1]}, "a device is an index"),
        ({"devices": ["gpu"]}, "a device is an index"),
        ({"devices": ["cuda:99"]}, "this machine has"),
        ({"devices": ["cpu", "cuda:0"]}, "of one type"),
        ({"timeout": 0}, "timeout must be"),
        ({"passes": ["ulyses"]}, "Did you mean 'ulysses'"),
        ({"passes": PASSES, "example": print}, "example= is for"),
        ({"passes": Recipe(PASSES), "mesh": {"width": 2}}, "its own mesh"),
        ({"model": "a name"}, "holds no nn.Module"),
        ({"model": {"net": nn.Linear(1, 1), "lock": threading.Lock()}}, "Give a function that builds"),
        ({"model": surgery.apply_passes(nn.Conv3d(1, 1, 3), ["patch_conv3d"])}, "rewritten already"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        parallelize(**{"model": Sampler(), **options})


SCRIPT = """
import signal, time
import surgery
from support.serving import PASSES, Sampler, rank_processes

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
fast = surgery.parallelize(Sampler(), 2, PASSES)
for _ in range(2):
    try:
        print(*rank_processes(fast), flush=True)
        fast(steps=10**9, bar=True)
    except KeyboardInterrupt:
        pass
"""


def test_a_script_survives_ctrl_c_and_its_death_leaves_no_process(tmp_path):
    (script := tmp_path / "without_a_main_guard.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=ENVIRONMENT, **pipes) as caller:
        try:
            processes = caller.stdout.readline().split()
            while b"sampling" not in (text := caller.stderr.read1()):
                assert text
            caller.send_signal(signal.SIGINT)
            assert caller.stdout.readline().split() == processes
        finally:
            caller.kill()
    assert len(processes) == 2 and have_ended(list(map(int, processes)))


JOB = """
import os, time
from concurrent.futures import CancelledError
import pytest, torch, surgery
from support.serving import PASSES, Sampler, SizeError, seeded

class Fast:
    rate = 0.9

alone = seeded(Sampler)
with surgery.parallelize(alone, passes=PASSES, timeout=60) as fast:
    print("driving on rank", os.environ["RANK"])
    with pytest.raises(SizeError):
        fast(width=1)
    with pytest.raises(CancelledError):
        fast(steps=10**9, callback=lambda *_: fast.cancel() and None)
    fast.schedule = alone.schedule = Fast()
    assert fast.on_ranks(lambda model: type(model.schedule)) is Fast
    fast.on_ranks(lambda _: surgery.init(timeout=1))
    time.sleep(1.5)
    fast.on_ranks(lambda _: surgery.init(timeout=60))
    steps = []
    ours = seeded(fast, callback=lambda _, step, __: steps.append(step)), torch.rand(2)
    torch.testing.assert_close(ours, (seeded(alone), torch.rand(2)))
    assert steps == [0, 1, 2]
    assert surgery.report(fast).passes[0].mesh.startswith("2 ranks")
with pytest.raises(RuntimeError, match="one parallelize"):
    surgery.parallelize(alone)
print("all is well")
"""


def test_under_torchrun_the_first_of_two_nodes_drives(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = {**ENVIRONMENT, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with ExitStack() as stack, (log := tmp_path / "log").open("a") as file:
        nodes = []
        for index in range(2):
            command = [*launch, f"--node-rank={index}", script]
            nodes.append(
                stack.enter_context(subprocess.Popen(command, stdout=file, stderr=file, env=environment))
            )
            stack.callback(nodes[-1].terminate)
        codes = [node.wait(120) for node in nodes]
    assert codes == [0, 0], log.read_text()
    lines = [line for line in log.read_text().splitlines() if line.startswith(("driving", "all is"))]
    assert lines == ["driving on rank 0", "all is well"]
