"""Inputs that share memory with other tensors, and torch's own shortcuts that a subclass never hears of."""

import copy

import pytest
import torch
from helpers import assert_same
from torch import nn

from surgery import apply_passes


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function, self.state = nn.Linear(4, 4), function, torch.randn(4, 4)

    def forward(self, x, others):
        return self.linear(self.function(self, x, others))


def write_other(self, x, others):
    others[0].mul_(2)
    return x


def write_input(self, x, others):
    return x.mul_(2) + others[0].sum() + self.state


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [write_other, write_input])
def test_a_write_beside_an_alias_is_refused_and_one_beside_a_neighbour_is_not(function, mode):
    reference = Calling(function)
    model = apply_passes(copy.deepcopy(reference), ["data_parallel"])
    with mode():
        x = torch.randn(4, 8)
        with pytest.raises(RuntimeError, match="shared its memory"):
            model(x[:, :4], [x[:, 3:]])
        y = x.clone()
        assert_same(model(x[:, :4], [x[:, 4:]]), reference(y[:, :4], [y[:, 4:]]))
        assert_same(x, y)


@pytest.mark.ranks(2)
@torch.no_grad()
def test_an_alias_on_the_model():
    model = apply_passes(Calling(write_input), ["data_parallel"])
    with pytest.raises(RuntimeError, match="shared its memory"):
        model(model.state, [torch.ones(1)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_assigning_a_sharded_tensor_to_data(mode):
    model = apply_passes(Calling(lambda self, x, _: setattr(self.state, "data", x)), ["data_parallel"])
    before = model.state.clone()
    with mode(), pytest.raises(RuntimeError, match=r"use copy_\(\)"):
        model(torch.randn(4, 4), [])
    assert_same(model.state, before)


class OwnLoop(nn.TransformerEncoder):
    def forward(self, x, src_key_padding_mask):
        return self.layers[1](self.layers[0](x), src_key_padding_mask=src_key_padding_mask)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "spec", ["data_parallel", "tensor_parallel", "shard_weights", ("pipeline_parallel", {"microbatches": 2})]
)
@pytest.mark.parametrize("cls", [nn.TransformerEncoder, OwnLoop])
def test_the_padded_positions_of_torchs_encoder(cls, spec):
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    reference = cls(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, norm).eval()
    model, x = apply_passes(copy.deepcopy(reference), [spec]), torch.randn(2, 6, 8)
    at_the_end = torch.arange(6) >= torch.tensor([[5], [2]])
    for padding in at_the_end, torch.stack([at_the_end[0], at_the_end[1].flip(0)]):
        for with_autograd in False, True:
            with torch.set_grad_enabled(with_autograd):
                assert_same(*(m(x, src_key_padding_mask=padding).detach() for m in (model, reference)))
