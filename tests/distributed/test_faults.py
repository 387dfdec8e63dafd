"""Ranks that disagree, fail or stay away; leaks."""

import gc
import subprocess
import sys
import weakref
from contextlib import nullcontext
from functools import _lru_cache_wrapper

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import device_type, rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import surgery
from examples import compare, every_pass, example, example_input
from surgery import apply_passes, report
from surgery.sharding.context import Context


def one_of(first, others):
    return others if rank() else first


@pytest.mark.ranks(3)
def test_ranks_that_disagree_on_the_passes():
    model, reference, x = example("vae_tile")
    conv = ["patch_conv3d"]
    for passes, options, message in [
        (one_of(conv, [*conv, "vae_tile"]), {}, r"rank 0: .*'patch_conv3d'\]\).*ranks 1, 2: .*'vae_tile'"),
        (one_of(conv, [("patch_conv3d", {"dim": "height"})]), {}, "option dim .*0: 'width'.*2: 'height'"),
        (one_of(conv, [("patch_conv3d", {"exclude": nn.GroupNorm})]), {}, "option exclude .*2: .*0.norm"),
        ([*conv, ("chunk", {"exclude": lambda path, _: path.endswith(str(rank()))})], {}, "exclude of chunk"),
        (conv, {"mesh": one_of({"width": 3}, None)}, "0: .* on width=3.*2: .* on 3 ranks"),
        (conv, {"strict": not rank()}, "on strict"),
    ]:
        with pytest.raises(RuntimeError, match=f"(?s)the ranks disagree.*{message}"):
            apply_passes(model, passes, **options)
    with pytest.raises(RuntimeError, match=r"(?s)parameter weight .*0: float32\[1, .*2: float16\[1, "):
        apply_passes(nn.Conv3d(1, 1, 1, dtype=one_of(None, torch.half)), conv)
    assert not report(model).passes
    compare(apply_passes(model, conv), reference, x)
    apply_passes(model, [("place_output", {"on": one_of("first", "sharded")})])
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"(?s)0: .*on='first'.*2: .*on='sharded'"):
        model.decode(x)


@pytest.mark.ranks(4)
def test_a_part_of_the_job_adds_a_pass_by_itself():
    mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("data", "width"))["width"]
    model, reference, x = example("vae_tile")
    if rank() < 2:
        apply_passes(model, ["patch_conv3d"], mesh=mesh)
        compare(apply_passes(model, ["vae_tile"]), reference, x)


@pytest.mark.ranks(4)
def test_what_ranks_may_choose_for_themselves():
    model, reference, x = example("vae_tile")
    passes = ["patch_conv3d", ("chunk", {"budget": 4096 << rank()}), ("vae_tile", {"progress": not rank()})]
    compare(apply_passes(model, passes), reference, x)

    model, reference, x = example("patch_conv3d")
    passes = [("patch_conv3d", {"dim": ["width", "height"][rank() // 2], "exclude": lambda *_: False})]
    compare(apply_passes(model, passes, mesh={"data": 2, "width": 2}), reference, x)

    model, reference, x = example("patch_conv3d")
    if rank() == 0:
        compare(apply_passes(model, ["chunk", "patch_conv3d"], mesh={"data": 4, "width": 1}), reference, x)


@pytest.mark.ranks(2)
@every_pass
def test_the_next_call_works_after_an_error_that_all_ranks_saw(name):
    model, reference, x = example(name)
    apply_passes(model, [name])
    for given, context, message in [
        (example_input(name, 7 + rank()), nullcontext(), r"(?s)disagree.*rank 0: .*7.*rank 1: .*8"),
        (x.to(one_of(torch.float32, torch.float64)), nullcontext(), "(?s)0: .*float32.*1: .*float64"),
        (x, one_of(torch.no_grad(), nullcontext()), "(?s)autograd off.*autograd on"),
        (x, torch.autocast(x.device.type, enabled=rank() == 1), "rank 1: .*autocast to"),
        (x[:, :3] if x.ndim == 5 else x[..., :3], nullcontext(), "channels|shape"),
    ]:
        with context, pytest.raises(RuntimeError, match=message):
            model(given)
        compare(model, reference, x, backward=True)


@pytest.mark.ranks(2)
def test_ranks_that_would_sum_in_different_dtypes():
    model, _, x = example("tensor_parallel")
    apply_passes(model, ["tensor_parallel"])
    surgery.init(float32_sums=rank() == 1)
    with pytest.raises(RuntimeError, match=r"rank 1: .*float32 sums"):
        model(x)


@pytest.mark.ranks(2)
@every_pass
def test_debugging_compares_values(name):
    model, reference, x = example(name)
    assert surgery.init(debug=True).type == x.device.type
    path, weight = list(model.named_parameters())[-1]
    saved = weight.detach().clone()
    weight.data.view(-1)[0] += rank() * 1e-6
    with pytest.raises(RuntimeError, match=f"(?s)on the values of {path}:.*rank 0: .*checksum"):
        apply_passes(model, [name])
    weight.data.copy_(saved)
    apply_passes(model, [name])
    with pytest.raises(RuntimeError, match="disagree on argument 0 of"):
        model(x + rank() * 1e-6)
    with pytest.raises(RuntimeError, match=r"(?s)on the mode of the model.*0: eval.*1: train"):
        model.train(rank() == 1)(x)
    compare(model.train(), reference, x, backward=True)


@pytest.mark.ranks(4)
def test_debugging_follows_weights_and_inputs_that_are_sharded_over_other_ranks():
    model, reference, x = example("ulysses")
    surgery.init(debug=True)
    compare(apply_passes(model, ["tensor_parallel", "ulysses"]), reference, x)
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(1 + (rank() > 1))
    with pytest.raises(RuntimeError, match=r"values of blocks\.1\.up\.weight"):
        model(x)


def with_short_timeout(name):
    model, _, x = example(name)
    apply_passes(model, [name])(x)
    dist.barrier()
    surgery.init(timeout=1.5)
    return model, x


def fail(*_):
    raise KeyError("lost")


@pytest.mark.ranks(3)
def test_a_rank_that_never_makes_the_call_is_named():
    model, x = with_short_timeout("patch_conv3d")
    if rank() == 0:
        with pytest.raises(
            RuntimeError, match=r"(?s)rank 0 called forward, but not all.*gave up on ranks 1, 2 in.*1500ms"
        ):
            model(x)
        with pytest.raises(RuntimeError, match="rank 0 called apply_passes, but not all"):
            apply_passes(nn.Conv3d(1, 1, 1), ["patch_conv3d"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "path", "waited"),
    [
        ("patch_conv3d", "blocks.1.conv", "an exchange for conv3d in blocks.1.conv"),
        (
            "ulysses",
            "blocks.1.attention",
            "an exchange for scaled_dot_product_attention in blocks.1.attention",
        ),
        ("tensor_parallel", "blocks.1.down", "an exchange for linear in blocks.1.down"),
    ],
)
def test_a_rank_that_raises_alone_and_tries_again_corrupts_nothing(name, path, waited):
    model, x = with_short_timeout(name)
    if rank() == 1:
        with model.get_submodule(path).register_forward_pre_hook(fail), pytest.raises(KeyError):
            model(x)
    with pytest.raises(
        RuntimeError, match=one_of(f"rank 0 gave up on rank 1 in {waited}", "not all of ranks")
    ):
        model(x)


@pytest.mark.ranks(2)
def test_a_rank_that_skips_the_backward_pass():
    model, x = with_short_timeout("ulysses")
    loss = model(x).sum()
    if rank() == 0:
        with pytest.raises(RuntimeError, match=r"gave up on rank 1 in .* in the backward pass"):
            loss.backward()


KILLED = """
import os, signal, sys, torch, surgery
rank = int(os.fork() == 0)
surgery.init(rank=rank, world_size=2, init_method=sys.argv[1], device="cpu", timeout=600)
model = torch.nn.Sequential(torch.nn.Conv3d(1, 1, 3), torch.nn.Conv3d(1, 1, 3))
if rank:
    model[1].register_forward_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
surgery.apply_passes(model, ["patch_conv3d"])(torch.ones(1, 1, 5, 5, 9))
"""


def test_a_rank_that_is_killed_is_missed_at_once(tmp_path):
    command = [sys.executable, "-c", KILLED, f"file://{tmp_path}/store"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "rank 0 gave up on rank 1 in an exchange for conv3d in 1." in done.stderr


def held():
    """What a leak would add to."""
    gc.collect()
    tensors = (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor) and not x.is_meta)
    return {
        "tensors": sum(1 for _ in tensors),
        "process groups": dist.get_pg_count(),
        "files": psutil.Process().num_fds(),
    }


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", [["vae_fast", "vae_tile"], ["ulysses"]], ids="+".join)
def test_200_calls_with_changing_shapes_leak_nothing(passes):
    gc.unfreeze()  # a pool's ranks hide what they imported from the collector
    caches = [x for x in gc.get_objects() if type(x) is _lru_cache_wrapper and "surgery" in x.__module__]
    assert caches
    gc.collect()
    gc.freeze()  # what earlier tests left behind is not counted
    name = passes[-1]
    model = apply_passes(example(name)[0], passes)

    def after(sizes):
        for size in sizes:
            with torch.set_grad_enabled(size % 8 == 0):
                out = model(example_input(name, size))
            if out.requires_grad:
                out.sum().backward()
        del out
        unbounded = sum(cache.cache_info().currsize for cache in caches if not cache.cache_info().maxsize)
        for cache in caches:
            if cache.cache_info().maxsize:
                cache.cache_clear()
        for context in Context.by_id.values():
            context.plans.clear()  # bounded too
        counts, objects = held() | {"cache entries": unbounded}, gc.get_objects()
        # An abstract class remembers each class that it was asked about, in two objects.
        known = sum(type(x) is type(len) and x.__name__ == "_destroy" for x in objects)
        return counts, len(objects) - 2 * known

    (early, objects), (late, more_objects) = after(range(2, 42)), after(range(42, 202))
    assert late.pop("files") <= early.pop("files")  # those of earlier tests may still be closing
    assert late == early, (early, late)
    assert more_objects - objects < 160  # less than one for each call


@pytest.mark.ranks(2)
@every_pass
def test_a_trained_model_is_freed(name):
    model, _, x = example(name)
    apply_passes(model, [name])(x).sum().backward()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
