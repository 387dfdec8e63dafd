"""Set-up, meshes and collectives."""

import os
import random
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from helpers import rank
from torch import nn

import surgery
from surgery.comm.collectives import all_gather, all_reduce, broadcast, fetch
from surgery.comm.functional import recording
from surgery.comm.group import Group
from surgery.comm.host import gather_text
from surgery.comm.redistribute import move, redistribute, schedule_for
from surgery.comm.schedule import Transfer
from surgery.launch.pool import RankError
from surgery.mesh.mesh import Mesh
from surgery.sharding.layout import Layout

HAVE = list(pairwise([0, 4, 4, 9]))
WANT = [(-2, 7), (3, 5), (8, 11)]


@pytest.mark.ranks(3)
def test_fetch_moves_every_dtype_from_strided_pieces():
    for dtype in torch.float32, torch.bfloat16, torch.complex64, torch.bool, torch.int16, torch.float64:
        full = (torch.arange(2 * 3 * 13).view(2, 13, 3) % 5).to(dtype).mT  # positions -2 to 11
        full[..., :2] = full[..., 11:] = 0
        (a, b), (c, d) = HAVE[rank()], WANT[rank()]
        assert fetch(full[..., a + 2 : b + 2], 2, HAVE, WANT, Group.world()).equal(full[..., c + 2 : d + 2])
        assert broadcast(full if rank() == 2 else torch.empty_like(full), 2, Group.world()).equal(full)


@pytest.mark.ranks(3)
def test_each_backward_is_the_adjoint():
    group, me = Group.world(), rank()
    torch.manual_seed(me)
    columns = Layout(group, 1, (0, 0, 1, 3))
    for size, collective in [
        (HAVE[me][1] - HAVE[me][0], lambda x: fetch(x, 0, HAVE, WANT, group)),
        (3 * me, lambda x: move(x.view(3, me), columns.moving_to(Layout.even(group, 0, 3)), group)),
        (me, lambda x: move(x, columns.at(0).gathering, group)),
        (5 * (me == 1), lambda x: move(x, Layout.on_one_rank(group, 1, 0, 5).gathering, group)),
        (4, lambda x: all_gather(x, group)),
        (4, lambda x: all_reduce(x[::2], group)),
    ]:
        x = torch.randn(size, dtype=torch.float64, requires_grad=True)
        y = collective(x)
        y.backward(weights := torch.randn_like(y))
        forward, backward = all_reduce(torch.stack([(y * weights).sum(), (x * x.grad).sum()]).detach(), group)
        assert forward != 0
        torch.testing.assert_close(forward, backward)


def random_layout(rng, group, shape):
    dim = rng.randrange(len(shape))
    outer = rng.choice([n for n in (1, 1, 2) if shape[dim] % n == 0])
    period = shape[dim] // outer
    if rng.random() < 0.4:
        return Layout.even(group, dim, period, outer=outer)
    cuts = sorted(rng.randint(0, period) for _ in range(group.size * rng.choice([1, 2]) - 1))
    return Layout(group, dim, (0, *cuts, period), outer)


@pytest.mark.ranks(3)
def test_a_graph_moves_what_eager_code_moves(trials):
    group, rng = Group.world(), random.Random(0)
    torch.manual_seed(rank())
    for _ in range(150 * trials):
        shape, order = [rng.choice([1, 2, 6, 7, 12]) for _ in range(3)], tuple(rng.sample(range(3), 3))
        layout = random_layout(rng, group, shape)
        halos = [sorted(rng.sample(range(-2, layout.period + 3), 2)) for _ in range(3)]
        moving = layout.moving_to(random_layout(rng, group, shape))
        route = rng.choice([layout.gathering, layout.fetching(halos), moving, moving])
        route = rng.choice([route, route.adjoint])
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.complex64, torch.int16])
        local = route.local_shape(shape, route.have[rank()])
        tensors = [
            torch.randint(9, local[::-1]).to(dtype).permute(2, 1, 0) for _ in range(rng.choice([1, 2]))
        ]
        schedule = schedule_for((Transfer(route, tuple(shape), order),) * len(tensors), rank())
        expected = [*redistribute(tensors, schedule, group), all_reduce(tensors[0].sum(), group)]
        with recording():
            actual = [*redistribute(tensors, schedule, group), all_reduce(tensors[0].sum(), group)]
        torch.testing.assert_close(actual, expected)


@pytest.mark.ranks(3)
def test_text_of_any_length():
    assert gather_text("é" * rank(), Group.world()) == ["", "é", "éé"]


@pytest.mark.ranks(4)
def test_mesh_groups_are_made_once():
    mesh = Mesh.of({"tile": 2, "width": 2})
    assert mesh.group("tile").ranks == (rank() % 2, rank() % 2 + 2)
    assert mesh.group("width").rank == rank() % 2 and mesh.group("tile", "width").size == 4
    assert mesh.group("tile").handle is Mesh.of({"tile": 2, "data": 2}).group("tile").handle


@pytest.mark.ranks(2)
def test_bad_meshes():
    conv = nn.Conv3d(1, 1, 1)
    for mesh, message in [
        ({"tile": 2, "width": 3}, "tile=2 x width=3 has 6 ranks, but the job has 2"),
        ({"widht": 2}, "Did you mean 'width'"),
        ({"width": 2.0}, "positive whole number"),
        ({"data": 2}, "axis named 'width'"),
        (dist.device_mesh.init_device_mesh("cpu", (2,)), "no axis names"),
    ]:
        with pytest.raises(ValueError, match=message):
            surgery.apply_passes(conv, ["patch_conv3d"], mesh=mesh)
    assert type(conv) is nn.Conv3d
    surgery.apply_passes(conv, ["patch_conv3d"], mesh={"width": 2})
    with pytest.raises(ValueError, match="undo"):
        surgery.apply_passes(conv, [("vae_tile", {"decode": "", "decoder": ""})], mesh={"tile": 2})


def raise_on_second_rank():
    if rank() == 1:
        raise KeyError("lost")
    dist.barrier()


def test_the_pool_reports_a_failed_rank_and_recovers(pool):
    with pytest.raises(RankError, match=r"(?s)rank 1: Traceback.*KeyError: 'lost'"):
        pool.run(raise_on_second_rank, world_size=2)
    assert pool.run(os.getenv, "RANK", world_size=2) == ["0", "1"]
