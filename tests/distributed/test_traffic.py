"""Which collectives a call makes, with which peers, and how many bytes they carry."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check_passes, inferred, rank
from stacks import Stack, check_training
from support.costs import Message, Traffic
from torch import nn

import surgery
from examples import example
from surgery import apply_passes
from surgery.comm.host import HostGroup


def traffic_of(function, *args):
    """Of a warm call. The first may change the layout of a weight."""
    inferred(function, *args)
    with Traffic() as traffic:
        inferred(function, *args)
    return traffic


@pytest.mark.ranks(4)
@pytest.mark.parametrize("with_autograd", [False, True])
def test_a_halo_goes_to_the_neighbours_alone(with_autograd):
    model = apply_passes(nn.Sequential(nn.Conv3d(2, 2, 1), nn.Conv3d(2, 2, 3, padding=1)), ["patch_conv3d"])
    with torch.set_grad_enabled(with_autograd), Traffic() as traffic:
        model(torch.randn(1, 2, 3, 5, 16))
    neighbours, column = [r for r in (rank() - 1, rank() + 1) if 0 <= r < 4], 2 * 3 * 5 * 4
    assert traffic.messages == [
        *(Message("receive", torch.float32, column, peer) for peer in neighbours),
        *(Message("send", torch.float32, 0, peer) for peer in neighbours),
        Message("all-gather", torch.float32, 12 * column),
    ]


@pytest.mark.ranks(4)
def test_the_ring_talks_to_the_next_rank_and_the_previous_one():
    model = apply_passes(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), ["ring"])
    with Traffic() as traffic:
        model(torch.randn(1, 16, 8)).sum().backward()
    peers = {(message.kind, message.peer) for message in traffic.messages if message.peer is not None}
    assert peers == {("send", (rank() + 1) % 4), ("receive", (rank() - 1) % 4)}
    assert "all-to-all" not in traffic.kinds


class JointBlock(nn.Module):
    """As in Flux: text and image tokens attend together, with a table of positions, and part again."""

    def __init__(self):
        super().__init__()
        self.text, self.image, self.out = nn.Linear(8, 24), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, image, text, table):
        joint = torch.cat([self.text(text), self.image(image)], 1) * table
        q, k, v = (x.unflatten(-1, (4, 2)).transpose(1, 2) for x in joint.chunk(3, -1))
        out = self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        new_text, new_image = out.split([text.size(1), image.size(1)], 1)
        return image + new_image, text + new_text


class Joint(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(JointBlock() for _ in range(depth))

    def forward(self, image, text):
        table = torch.linspace(0, 1, image.size(1) + text.size(1))[:, None]
        for block in self.blocks:
            image, text = block(image, text, table)
        return image


@pytest.mark.ranks(2, 3)
def test_joining_text_and_image_moves_no_data():
    model, inputs = Joint(3), (torch.randn(1, 17, 8), torch.randn(1, 7, 8))
    check_passes(model, ["ulysses"], *inputs)
    assert traffic_of(model, *inputs).kinds == [*["all-to-all"] * 6, "all-gather"]


class Feedforward(nn.Module):
    """Its result has two uses."""

    def __init__(self, *after):
        super().__init__()
        self.up, self.down, self.after = nn.Linear(8, 16), nn.Linear(16, 8), nn.Sequential(*after)

    def forward(self, x):
        out = self.down(F.gelu(self.up(x)))
        return self.after(out.sin() + out)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("float32_sums", [False, True])
def test_a_pending_sum_is_reduced_once_and_in_its_own_dtype(float32_sums):
    model, x = Feedforward().bfloat16(), torch.randn(3, 8).bfloat16()
    expected, wire = inferred(model, x), torch.float32 if float32_sums else torch.bfloat16
    surgery.init(float32_sums=float32_sums)
    apply_passes(model, ["tensor_parallel"])
    assert traffic_of(model, x).messages == [Message("all-reduce", wire, 24 * wire.itemsize)]
    assert_same(inferred(model, x), expected, 3e-2)


@pytest.mark.ranks(2)
def test_queries_keys_and_values_sum_their_input_gradient_once():
    model, x = Stack(1, dim=8, heads=2).blocks[0].attention, torch.randn(2, 6, 8, requires_grad=True)
    model.norm = nn.Identity()
    loss = apply_passes(model, ["tensor_parallel"])(x.sin()).sum()
    with Traffic() as traffic:
        loss.backward()
    assert [message.received for message in traffic.messages if message.kind == "all-reduce"] == [x.nbytes]


class Gated(Feedforward):
    """Only a shard of the sum is needed, since it meets split features."""

    def __init__(self):
        super().__init__()
        self.gate, self.out = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.out(self.gate(x) * self.down(F.gelu(self.up(x))))


@pytest.mark.ranks(2)
def test_a_sum_of_which_a_shard_is_needed_is_a_reduce_scatter():
    model, x = Gated(), torch.randn(3, 8)
    check_training(copy.deepcopy(model), ["tensor_parallel"], x)
    apply_passes(model, ["tensor_parallel"])
    assert traffic_of(model, x).kinds == ["reduce-scatter", "all-reduce"]


@pytest.mark.ranks(2)
def test_fully_sharded_weights_get_their_gradients_by_reduce_scatter():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    loss = apply_passes(model, ["data_parallel", "shard_weights"])(torch.randn(4, 8)).sum()
    with Traffic() as traffic:
        loss.backward()
    assert Counter(traffic.kinds) == {"all-gather": 2, "reduce-scatter": 2}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", ["patch_conv3d", "ulysses", "ring", "data_parallel", "shard_weights"])
def test_half_precision_travels_as_half_precision(passes):
    model, _, x = example(passes)
    if passes == "patch_conv3d":
        (model := model.blocks[0]).norm = nn.Identity()  # its statistics are float32
    messages = traffic_of(apply_passes(model.bfloat16(), [passes]), x.bfloat16()).messages
    assert {message.dtype for message in messages} == {torch.bfloat16}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", ["tensor_parallel+ulysses", "data_parallel+ulysses", "ulysses+ring"])
def test_a_deep_model_on_two_axes_makes_one_handshake_each_way(passes):
    model, x = apply_passes(Stack(4, dim=8, heads=2), passes.split("+")), torch.randn(3, 7, 5)
    model(x)
    with mock.patch.object(HostGroup, "handshake", autospec=True, side_effect=HostGroup.handshake) as spy:
        loss = model(x).sum()
        assert spy.call_count == 1
        loss.backward()
    assert spy.call_count == 2
