"""Sharing out ranks, ``Topology``, and ranks that are set apart for the VAE."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same, rank
from support.topology import Denoiser, Pipeline
from torch import nn

from surgery import Topology, apply_passes, report, undo


@pytest.mark.ranks(2)
def test_a_later_call_gets_only_ranks_that_are_left():
    model = apply_passes(Denoiser(), ["ulysses"])
    with pytest.raises(ValueError, match="no ranks are left for cfg_parallel: all 2 went to ulysses"):
        apply_passes(model, ["cfg_parallel"])
    apply_passes(model, ["ring"])
    assert [entry.name for entry in report(model).passes] == ["ulysses", "ring"]

    model = apply_passes(apply_passes(Denoiser(), ["shard_weights"]), ["data_parallel"])
    assert report(model).passes[-1].mesh == "data=2"

    outer = nn.Sequential(apply_passes(Denoiser(), ["ulysses"]))
    with pytest.raises(ValueError, match="would both spread over the same ranks"):
        apply_passes(outer, ["data_parallel"])
    assert len(report(outer).passes) == 1

    model = apply_passes(Denoiser(), ["ulysses"], mesh={"data": 1, "ulysses": -1})
    assert report(model).passes[0].mesh == "data=1 x ulysses=2"


@pytest.mark.ranks(4)
def test_groups_and_messages():
    job, me = Topology(cfg=2, ulysses=2), rank()
    for axis, expected in ("ulysses", 1 + 4 * (me // 2)), ("cfg", 2 + 2 * (me % 2)), ("ring", me), (None, 6):
        dist.all_reduce(total := torch.tensor([me]), group=job.group(axis))
        assert total.item() == expected and job.group(axis) is job.group(axis)
    job.barrier()

    received = job.broadcast({"text": "é" * me, "x": torch.full((2,), me)}, source=3)
    assert received["text"] == "ééé" and received["x"].tolist() == [3, 3]
    with pytest.raises(TypeError, match="can't be pickled"):
        job.broadcast(lambda: 0)

    joined, array = job.gather(torch.full((2, me), me), dim=-1), job.gather_numpy(torch.tensor(me / 2))
    if job.is_main:
        assert joined.tolist() == [[1, 2, 2, 3, 3, 3]] * 2 and np.array_equal(array, [0, 0.5, 1, 1.5])
    else:
        assert joined is None and array is None
    with pytest.raises(ValueError, match=r"rank 3: torch.float32\[1, 3\] along dim 0"):
        job.gather(torch.ones(1, me))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("noise", [0.0, 0.5])
@pytest.mark.parametrize(
    "degrees",
    [
        {"cfg": 2, "ulysses": 2, "width": 2},
        {"cfg": 2, "width": 2, "separate_vae": True},
        {"ulysses": 3, "separate_vae": True},
    ],
    ids=str,
)
def test_a_pipeline_gives_every_rank_the_one_device_result(degrees, noise):
    pipe, job = Pipeline(), Topology(**degrees)
    pipe.transformer.noise = noise
    reference = copy.deepcopy(pipe)
    apply_passes(pipe, {"transformer": ["cfg_parallel", "ulysses"], "vae": ["patch_conv3d"]}, mesh=job)
    with mock.patch.object(F, "linear", wraps=F.linear) as linear:
        for generator in None, torch.Generator(torch.get_default_device()):
            videos = []
            for one in reference, pipe:
                torch.manual_seed(1)
                linear.reset_mock()
                videos.append(one(generator and generator.manual_seed(2)))
            assert_same(videos[1], videos[0])
    assert bool(linear.call_count) == bool(job.ranks("cfg"))
    if job.ranks("cfg") and job.size("cfg") == 2 and not noise:
        assert "branch 2" in report(pipe).passes[0].last_call
    assert [entry.name for entry in report(pipe).passes] == ["cfg_parallel", "ulysses", "patch_conv3d"]

    undo(pipe)
    assert "forward" not in vars(pipe.transformer) and "decode" not in vars(pipe.vae)


@pytest.mark.ranks(3)
def test_a_pending_result_that_is_used_early_reaches_the_ranks_set_apart():
    model, (x, a, b) = Denoiser().eval(), torch.randn(3, 1, 1, 8)
    with torch.no_grad():
        expected = model(x, a)["sample"]
        apply_passes(model, ["cfg_parallel"], mesh=Topology(cfg=2, separate_vae=True))
        for prompt in a, b, a, b:
            model(x, prompt)
        pending = model(x.clone(), a)["sample"]
        assert "Pending" in repr(pending)
        assert_same(pending + 0, expected)


@pytest.mark.ranks(3)
def test_errors_reach_the_ranks_set_apart():
    pipe, job = Pipeline(), Topology(ulysses=2, separate_vae=True)
    with pytest.raises(ValueError, match="ulysses matched nothing in Vae"):
        apply_passes(pipe, {"transformer": ["ring"], "vae": ["ulysses"]}, mesh=job)
    assert not report(pipe).passes and "forward" not in vars(pipe.transformer)
    with pytest.raises(ValueError, match="keeps 'cfg' for the model and 'width' for the VAE"):
        apply_passes(pipe.vae, ["cfg_parallel", "patch_conv3d"], mesh=job)
    with pytest.raises(ValueError, match="can't leave a result sharded"):
        apply_passes(pipe.vae, ["patch_conv3d", ("place_output", {"on": "sharded"})], mesh=job)

    apply_passes(pipe, {"transformer": ["ulysses"], "vae": ["patch_conv3d"]}, mesh=job)
    assert report(pipe).passes[1].mesh == "data=1, on rank 2"
    with pytest.raises(RuntimeError, match=r"call Vae\.decode under torch\.no_grad"):
        pipe.vae.decode(torch.ones(1, 2, 2, 2, 9))
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="channels"):
            pipe.vae.decode(torch.ones(1, 5, 2, 2, 9))
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            pipe.vae.decode(torch.ones(1, 2, 2, 2, 9 + rank()))
    assert pipe().shape == (1, 3, 2, 2, 9)
