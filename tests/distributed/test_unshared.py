"""A call in which a pass shares no work is in the report, and ``strict`` refuses it."""

import copy

import pytest
import torch
from helpers import assert_same
from torch import nn

from examples import example
from surgery import apply_passes, report


class Samples(nn.Module):
    """Takes a list with a tensor for each sample, and a table."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, samples, table):
        return torch.stack([(self.linear(x) + table[: len(x)]).mean(0) for x in samples])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.qkv = 2, nn.Linear(4, 12)

    def forward(self, x):
        return self.attend(x[0] if isinstance(x, list) else x)

    def attend(self, x):
        return nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()

    def forward(self, x, through="forward"):
        return getattr(self.attention, through)(x) if through else x


def check_unshared(model, name, reason, *inputs):
    expected, lenient = model(*inputs), apply_passes(copy.deepcopy(model), [name])
    for _ in range(2):
        assert_same(lenient(*inputs), expected)
    (entry,) = report(lenient).passes
    assert entry.last_call == "no work was shared" and f"shared no work 2x: {reason}" in str(entry)
    with pytest.raises(RuntimeError, match=f"{name} shares no work.*{reason}"):
        apply_passes(copy.deepcopy(model), [name], strict=True)(*inputs)
    return lenient


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["data_parallel", "cfg_parallel"])
def test_a_list_of_samples_and_a_batch_of_one(name):
    samples, table = [torch.randn(3, 4), torch.randn(5, 4)], torch.randn(6, 4)
    check_unshared(Samples(), name, "no argument is a tensor that holds the batch", samples, table)
    with torch.no_grad():
        check_unshared(Samples().eval(), name, "no argument", samples, table)
    model = check_unshared(nn.Linear(4, 4), name, "the batch, along dim 0, has one sample", torch.randn(1, 4))
    model(torch.randn(2, 4))
    assert report(model).passes[0].last_call != "no work was shared"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ulysses", "ring"])
def test_a_sequence_that_is_not_sharded(name):
    x = torch.randn(2, 5, 4)
    check_unshared(Cached(), name, "the sequence has one token", x[:, :1])
    check_unshared(Cached(), name, "no argument of the blocks", [x])
    check_unshared(Cached(), name, "the call reached none of the layers", x, "attend")


@pytest.mark.ranks(2)
def test_a_step_that_a_cache_answers_is_no_failure():
    model, x = apply_passes(Cached(), ["ulysses"], strict=True), torch.randn(2, 5, 4)
    model(x)
    model(x, through=None)
    assert not report(model).passes[0].unshared


@pytest.mark.ranks(2)
def test_the_report_names_a_pass_that_has_one_rank():
    model = apply_passes(Cached(), ["data_parallel", "ulysses"], mesh={"data": 2, "ulysses": 1})
    assert ["shares no work" in str(entry) for entry in report(model).passes] == [False, True]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["tensor_parallel", "shard_weights"])
def test_split_weights_that_were_replaced(name):
    model, reference, x = example(name)
    apply_passes(model, [name], strict=True)(x)
    model.load_state_dict(reference.state_dict(), assign=True)
    with pytest.raises(RuntimeError, match="replaced by whole ones"):
        model(x)


@pytest.mark.ranks(2)
def test_a_single_tile():
    model, reference, x = example("vae_tile")
    assert_same(apply_passes(model, ["vae_tile"])(x := x[..., :2, :]), reference(x))
    (entry,) = report(model).passes
    assert entry.last_call == "1 tile on every rank alike"
    assert "shared no work 1x: the call has one tile" in str(entry)
    with pytest.raises(RuntimeError, match=r"vae_tile shares no work.*the call has one tile"):
        apply_passes(reference, ["vae_tile"], strict=True)(x)
