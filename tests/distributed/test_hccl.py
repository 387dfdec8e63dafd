"""HCCL's limits on dtypes, with host tensors, since the stand-in device has no float64."""

import pytest
import torch
from helpers import rank
from standin import hccl

from surgery.comm.collectives import all_reduce
from surgery.comm.group import Group
from surgery.comm.objects import Link, pack, unpack

DTYPES = (
    torch.float64,
    torch.complex128,
    torch.complex64,
    torch.bfloat16,
    torch.int64,
    torch.uint8,
    torch.bool,
)


@pytest.mark.ranks(2)
def test_every_dtype_is_summed_and_sent_within_hccls_limits():
    with hccl.job():
        world = Group.world()
        for dtype in DTYPES:
            pieces = (torch.arange(24).view(2, 3, 4) % 5).to(dtype).mT
            assert all_reduce(pieces[rank()], world).equal(pieces[0] + pieces[1])
            assert all_reduce(pieces[:0], world).shape == (0, 4, 3)
            link = Link(world)
            link.send(pack([pieces[rank()], pieces[:0]]), 1 - rank())
            assert unpack(link.receive(1 - rank()))[0].equal(pieces[1 - rank()])
            link.flush()
