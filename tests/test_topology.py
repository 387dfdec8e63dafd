"""Sharing out ranks, ``Topology``, and ranks that are set apart for the VAE."""

import copy
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same, rank
from torch import nn

from surgery import Topology, apply_passes, report, undo
from surgery.comm import topology, world
from surgery.comm.shares import share_out


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.noise = nn.Linear(8, 24), nn.Linear(8, 8), 0.0

    def forward(self, x, prompt):
        q, k, v = self.qkv(x + prompt).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        x = self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return {"sample": x + self.noise * torch.randn(x.shape) if self.noise else x}


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Conv3d(2, 3, 3, padding=1)

    def decode(self, z, generator=None):
        return self.decoder(z + torch.randn(z.shape, generator=generator))


class Pipeline:
    def __init__(self):
        self.transformer, self.vae = Denoiser().eval(), Vae().eval()

    @torch.no_grad()
    def __call__(self, generator=None):
        x, prompts = torch.randn(1, 9, 8), torch.randn(2, 1, 1, 8).unbind()
        for _ in range(3):
            guided, plain = (self.transformer(x, prompt)["sample"] for prompt in prompts)
            x = plain + 3 * (guided - plain)
        video = self.vae.decode(x.view(1, 2, 2, 2, 9), generator)
        return video + torch.randn(1) + torch.randn(1, generator=generator)


@contextmanager
def as_rank(me, size, per_node=None):
    """A topology sends nothing, so its arithmetic can be checked for a job of any size."""
    environment = {"LOCAL_WORLD_SIZE": str(per_node)} if per_node else {}
    with (
        mock.patch.object(topology, "position", lambda: (me, size)),
        mock.patch.object(world, "position", lambda: (me, size)),
        mock.patch.dict("os.environ", environment),
    ):
        yield


@pytest.mark.parametrize(
    ("axes", "size", "expected"),
    [
        ("ring ulysses", 4, "4 ranks, shared out by the passes"),
        ("tile width", 4, "4 ranks, shared out by the passes"),
        ("cfg", 4, "cfg=4"),
        ("ulysses cfg", 4, "cfg=2 x ulysses=2"),
        ("ulysses cfg", 3, "cfg=1 x ulysses=3"),
        ("tensor ulysses", 4, "ulysses=2 x tensor=2"),
        ("tensor pipeline data", 8, "data=2 x pipeline=2 x tensor=2"),
        ("cfg ring ulysses", 12, "cfg=2 x ring=2 x ulysses=3"),
        ("data,ring,ulysses,width data", 4, "data=4"),
    ],
)
def test_shares(axes, size, expected):
    assert str(share_out([one.split(",") for one in axes.split()], tuple(range(size)))) == expected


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


def test_talkative_axes_stay_inside_a_node():
    with as_rank(13, 16, per_node=4):
        job = Topology(data=-1, cfg=2, tensor=2, ulysses=2, tile=2, width=4)
        assert repr(job) == "Topology(data=2, cfg=2, tile=2, width=4, ulysses=2, tensor=2)"
        assert [
            job.ranks(axis) for axis in ("tensor", "ulysses", "cfg", "data", "width", "tile", "ring")
        ] == [
            (12, 13),
            (13, 15),
            (9, 13),
            (5, 13),
            (12, 13, 14, 15),
            (9, 13),
            (13,),
        ]
        assert [job.rank(axis) for axis in (None, "tensor", "ulysses", "cfg", "width")] == [13, 1, 0, 1, 1]
        assert [job.crosses_nodes(axis) for axis in ("tensor", "ulysses", "width", "cfg")] == [0, 0, 0, 1]
        assert (job.nodes, job.local_rank, job.is_main, job.is_last) == (4, 1, False, False)


def test_inferred_degrees():
    with as_rank(7, 8):
        assert Topology(data=2, ulysses=4, tile=-1).size("tile") == 4
        assert Topology(tile=2, width=-1).size("width") == 4
        assert Topology(cfg=2, ulysses=-1, width=2, separate_vae=True).size("ulysses") == 3
        job = Topology(cfg=2, ulysses=2, tile=-1, width=2, separate_vae=True)
        assert (job.ranks("tile"), job.ranks("cfg"), job.size("cfg"), job.is_last) == ((5, 7), (), 2, True)
        with pytest.raises(ValueError, match="rank 7 is not on the axis 'cfg'"):
            job.rank("cfg")


@pytest.mark.parametrize(
    ("degrees", "message"),
    [
        ({"cfg": 2, "ulysses": 3}, "cfg=2 x ulysses=3 has 6 ranks, but the job has 8"),
        (
            {"cfg": 3, "ring": -1},
            r"ring can't be inferred: the job has 8 ranks, which is no multiple of 3 \(cfg=3",
        ),
        ({"cfg": -1, "tile": -1}, "only one size can be inferred, but cfg and tile"),
        ({"ulysses": 8, "tile": 3}, "tile=3 has 3 ranks, which does not divide the job's 8"),
        (
            {"ulysses": 8, "tile": 2, "separate_vae": True},
            r"has 8 ranks, but the job has 8 - 2 for the VAE .* = 6",
        ),
        ({"tile": 8, "separate_vae": True}, "needs ranks for both"),
        ({"tensor": 0}, "'tensor' needs a positive whole number"),
        ({"tensor": True}, "'tensor' needs a positive whole number"),
    ],
)
def test_degrees_that_do_not_fit(degrees, message):
    with as_rank(0, 8), pytest.raises(ValueError, match=message):
        Topology(**degrees)


def test_without_a_process_group():
    job, x = Topology(ulysses=-1), torch.arange(3.0)
    job.barrier()
    assert (job.rank(), job.size("ulysses"), job.nodes, job.local_rank, job.group("cfg")) == (
        0,
        1,
        1,
        0,
        None,
    )
    assert job.is_main and job.is_last and job.broadcast({"a": 1}) == {"a": 1}
    assert job.gather(x).equal(x) and job.gather(x).data_ptr() != x.data_ptr()
    assert job.gather_numpy(x.bfloat16()).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="Did you mean 'ulysses'"):
        job.size("ulyses")
    pipe = apply_passes(Pipeline(), {"transformer": "ulysses", "vae": "patch_conv3d"}, mesh=job)
    assert pipe().shape == (1, 3, 2, 2, 9) and not dist.is_initialized()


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
    with pytest.raises(ValueError, match="can't leave a result in pieces"):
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
