"""``tensor_parallel``."""

import copy
from unittest import mock

import pytest
import torch
from helpers import assert_same, counted, inferred, rank
from stacks import Stack, check_training, held_share
from torch import nn
from torch.utils.checkpoint import checkpoint

from surgery import apply_passes, undo
from surgery.comm import wire


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize(
    "options",
    [{}, {"fused": True, "key_heads": 6}, {"fused": True}, {"heads": 2, "key_heads": 1, "dropout": 0.2}],
    ids=["grouped", "fused", "fused_grouped", "few_heads"],
)
def test_training(options):
    found = check_training(
        Stack(1, **options), ["tensor_parallel"], torch.randn(2, 7, 5), torch.randn(1, 4, 5)
    )
    kinds = {path: text.split()[0] for path, text in found.passes[0].matched.items()}
    assert kinds["blocks.0.attention.inputs.0"] == kinds["blocks.0.up"] == "column"
    assert kinds["blocks.0.attention.out"] == kinds["blocks.0.down"] == "row"


@pytest.mark.ranks(2)
def test_fused_projections_learn_to_keep_their_outputs_in_place():
    model, x = Stack(1, fused=True, key_heads=6), torch.randn(2, 7, 5)
    expected, _ = counted(model, x)
    apply_passes(model, ["tensor_parallel"], strict=True)
    for _ in range(3):
        with torch.inference_mode():
            assert_same(model(x), expected)
    block = model.blocks[0]
    assert [layer.weight.placements[0].outer for layer in (block.attention.inputs[0], block.up)] == [3, 2]

    moves = {
        name: mock.Mock(wraps=getattr(wire, name)) for name in ("all_to_all", "all_gather", "start_send_recv")
    }
    with mock.patch.multiple(wire, **moves):
        counted(model, x)
    assert sum(move.call_count for move in moves.values()) == 2  # the scale and the shift


@pytest.mark.ranks(4)
def test_with_a_sequence_that_is_sharded_too_and_checkpointing():
    model = Stack(1, checkpointed=True)
    check_training(model, ["ulysses", "tensor_parallel"], torch.randn(2, 7, 5), torch.randn(1, 4, 5))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["tensor_parallel", "pipeline_parallel", "shard_weights"])
def test_a_rank_holds_its_share_also_after_copying_and_casting(name):
    model, x = Stack(dim=96, heads=8, key_heads=4), torch.randn(2, 3, 5)
    reference = copy.deepcopy(model).double()
    apply_passes(model, [name])
    counted(model, x)
    assert held_share(model.blocks) < 0.28

    twin = copy.deepcopy(model)
    assert held_share(twin.blocks) < 0.28
    twin.double().load_state_dict(reference.state_dict())
    assert_same(inferred(twin, x.double()), inferred(reference, x.double()), 1e-10)
    assert all(type(p) is nn.Parameter for p in undo(twin).parameters())
    assert held_share(model.blocks) < 0.28


@pytest.mark.ranks(2)
def test_layers_with_no_safe_split_stay_whole_and_are_reported():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5)), nn.Linear(64, 2))
    model[1].weight = model[0].weight
    nn.utils.parametrizations.weight_norm(model[2])
    skipped = check_training(model, ["tensor_parallel"], torch.randn(3, 64)).passes[0].skipped
    assert {path: text.split()[-1] for path, text in skipped.items()} == {
        "0": "module's",
        "1": "module's",
        "2": "parameter",
        "5": "narrow",
    }


@pytest.mark.ranks(2)
def test_a_weight_that_is_in_use_is_named_and_the_model_is_unchanged():
    model = Stack(1)
    view = model.blocks[0].down.weight[0]
    with pytest.raises(RuntimeError, match=r"blocks\.0\.down\.weight can't be split"):
        apply_passes(model, ["tensor_parallel"])
    assert all(type(p) is nn.Parameter for p in model.parameters())
    assert view.equal(model.blocks[0].down.weight[0])


class Branches(nn.Module):
    """``function`` gets the input, two MLPs and a norm."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b = (nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(2))
        self.function, self.norm = function, nn.LayerNorm(8)

    def forward(self, x):
        return self.function(x, self.a, self.b, self.norm)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("samples", [slice(1, None), slice(1), 1], ids=str)
def test_a_replica_with_no_samples_splits_its_weights_like_the_others(samples):
    model = Branches(lambda x, a, *_: a(x[samples]))
    check_training(model, ["tensor_parallel", "data_parallel"], *torch.randn(2, 2, 5, 8))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b, _: (a(x), x + b(x))[1],
        lambda x, a, b, _: a(x) + b(x),
        lambda x, a, b, _: torch.mul(*[a(x), b(x)][::-1]),
    ],
    ids=["unused", "added", "used later"],
)
def test_one_rank_alone_may_log_the_output_of_a_row(function):
    model, x, log = Branches(function), torch.randn(2, 5, 8), []
    expected, logged = inferred(model, x), inferred(model.a, x).sum()
    apply_passes(model, ["tensor_parallel"])
    if rank() == 0:
        model.a.register_forward_hook(lambda *args: log.append(args[2].sum().item()))
    for with_autograd in False, False, True:
        with torch.set_grad_enabled(with_autograd):
            assert_same(model(x).detach(), expected)
    assert log == pytest.approx([logged.item()] * 3 * (rank() == 0), rel=1e-4)


@pytest.mark.ranks(2)
def test_a_checkpoint_around_a_function_that_ends_with_a_row():
    model = Branches(lambda x, a, _, norm: checkpoint(lambda x: norm(x + a(x)), x, use_reentrant=False) + x)
    check_training(model, ["tensor_parallel"], torch.randn(2, 5, 8))


@pytest.mark.ranks(2)
def test_backward_notices_a_write_to_a_pending_sum():
    model = Branches(lambda x, a, b, norm: (out := a(x)).add_(b(norm(out))))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        apply_passes(model, ["tensor_parallel"])(torch.randn(2, 5, 8)).sum().backward()


def with_data(tensor, data):
    tensor.data = data
    return tensor * 1


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@torch.no_grad()
def test_other_writes_to_a_pending_sum():
    x = torch.randn(2, 5, 8)
    for function in (
        lambda x, a, *_: with_data(out := a(x), 2 * out.data),
        lambda x, a, *_: torch.add(x[0], 1, out=(out := a(x))).expand(3, *out.shape),
    ):
        expected = (model := Branches(function))(x)
        assert_same(apply_passes(model, ["tensor_parallel"])(x), expected)
