"""Sharing out ranks, and the degrees of a ``Topology``."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.topology import Pipeline

from surgery import Topology, apply_passes
from surgery.comm import world
from surgery.mesh import topology
from surgery.mesh.automatic import automatic_mesh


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
        ("ring ulysses", 4, "4 ranks (automatic mesh)"),
        ("tile width", 4, "4 ranks (automatic mesh)"),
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
    assert str(automatic_mesh([one.split(",") for one in axes.split()], tuple(range(size)))) == expected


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
