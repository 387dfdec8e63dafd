"""``data_parallel`` with ``batch="local"``."""

import copy
import functools
import random
from contextlib import nullcontext

import pytest
import torch
from helpers import apply_to_any_size, assert_same, rank
from stacks import Calling, Stack, assert_same_gradients
from support.costs import Traffic
from torch import nn
from torch.utils.checkpoint import checkpoint

import surgery
from surgery import apply_passes
from surgery.sharding.gradients.sums import innermost

LOCAL = "data_parallel", {"batch": "local"}


def check_replicas(model, others, steps, mesh=None, loss=lambda _, out: out.square().mean()):
    """``steps[step][micro_step][replica]`` are the arguments of a call."""
    reference = copy.deepcopy(model)
    apply_to_any_size(model, [LOCAL, *others], mesh=mesh)
    optimizers = [torch.optim.SGD(m.parameters(), 0.05, momentum=0.9) for m in (model, reference)]
    for step in steps:
        for calls in step:
            own = rank() * len(calls) // torch.distributed.get_world_size()
            with nullcontext() if calls is step[-1] else surgery.no_sync(model):
                loss(model, out := model(*calls[own])).backward()
            outs = [reference(*args) for args in calls]
            for each in outs:
                (loss(reference, each) / len(calls)).backward()
            assert_same(out.detach(), outs[own].detach(), 1e-3)
        assert_same_gradients(model, reference)
        shards = [innermost(p.grad) for p in model.parameters() if p.grad is not None]
        held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in shards}
        assert sum(held.values()) <= 1.5 * sum(innermost(p).nbytes for p in model.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return reference


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "others, axis",
    [
        (["ulysses", "shard_weights"], "ulysses"),
        (["ring"], "ring"),
        (["tensor_parallel"], "tensor"),
        (["tensor_parallel", "shard_weights"], "tensor"),
        (["pipeline_parallel"], "pipeline"),
        (["shard_weights", "pipeline_parallel"], "pipeline"),
        (["cfg_parallel", "shard_weights"], "cfg"),
    ],
    ids=str,
)
def test_with_every_other_axis(others, axis):
    def calls():
        return [(torch.randn(2, 7, 5),), (torch.randn(4, 5, 5),)]

    check_replicas(Stack(2), others, [[calls(), calls()], [calls()]], {"data": 2, axis: 2})


@pytest.mark.ranks(4)
def test_convolutions_keep_the_first_replicas_statistics():
    model = nn.Sequential(nn.Conv3d(2, 3, 3, padding=1), nn.BatchNorm3d(3), nn.Conv3d(3, 1, 1))
    first, calls = copy.deepcopy(model), [(torch.randn(1, 2, 2, 3, n),) for n in (6, 9)]
    check_replicas(model, ["patch_conv3d"], [[calls]])
    first(*calls[0])
    assert_same(model[1].running_var, first[1].running_var)


class Routed(nn.Module):
    """Calls the blocks that it is told to, and scales a weight by a number that depends on the data."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 7)) for _ in range(5)
        )
        self.experts, self.checkpointed = nn.Parameter(torch.randn(2, 7, 7) / 3), checkpointed

    def forward(self, x, route):
        for index in route:
            block = self.blocks[index]
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
        return x @ (self.experts[len(route) % 2] * x.mean().cos())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_each_replica_takes_its_own_way_through_the_model(others, trial):
    choose = random.Random(trial)

    def calls():
        return [
            (torch.randn(choose.randint(1, 3), 7), choose.choices(range(5), k=choose.randint(0, 3)))
            for _ in range(3)
        ]

    for checkpointed in False, True:
        steps = [[calls() for _ in range(choose.randint(1, 2))] for _ in range(5)]
        small = "reduce_gradients", {"bucket_mb": 200 / 2**20}
        check_replicas(Routed(checkpointed), [*others, small], steps)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_a_penalty_on_the_weights_that_depends_on_the_data(others):
    def loss(model, out):
        return out.square().mean() * (1 + sum(p.square().sum() for p in model.parameters()) / 10)

    calls = [(torch.randn(2, 7), [0, 1]) for _ in range(2)]
    check_replicas(Routed(), others, [[calls]], loss=loss)


@pytest.mark.ranks(2)
def test_blocks_are_gathered_ahead_and_scattered_one_by_one():
    model, x = apply_passes(Routed(), [LOCAL, "shard_weights"]), torch.randn(2, 7, requires_grad=True)
    started = []
    model.blocks[1].register_forward_pre_hook(lambda *_: started.append(len(traffic.kinds)))
    for _ in range(2):
        with Traffic() as traffic:
            model(x, range(5)).sum().backward()
    assert started == [1, 2]
    assert [traffic.kinds.count(kind) for kind in ("all-gather", "reduce-scatter", "all-reduce")] == [
        11,
        6,
        1,
    ]


@pytest.mark.ranks(2)
def test_inner_modules_new_weights_and_copies():
    reference, batches = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 3, 4)
    reference[1].requires_grad_(False)
    model = copy.deepcopy(apply_passes(copy.deepcopy(reference), [LOCAL]))
    model[0](batches[rank()]).square().mean().backward()
    reference[0](batches).square().mean().backward()
    assert_same_gradients(model, reference)

    for each, x in (model, batches[rank()]), (reference, batches):
        torch.manual_seed(1)
        each.requires_grad_(False)[1].requires_grad_()
        each.append(nn.Linear(4, 2))(x).square().mean().backward()
    assert_same_gradients(model, reference)

    surgery.undo(model).zero_grad()
    if rank() == 0:
        model(batches[0]).sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_an_optimizer_in_the_backward_pass_sees_the_mean(others):
    reference, batches = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(2, 3, 4)
    model = apply_passes(copy.deepcopy(reference), [LOCAL, *others])
    for each, x in (model, batches[rank()]), (reference, batches):
        for weight in each.parameters():
            weight.register_post_accumulate_grad_hook(lambda w: torch.optim.SGD([w], 0.5).step())
        each(x).square().mean().backward()
    for weight, expected in zip(surgery.undo(model).parameters(), reference.parameters()):
        assert_same(weight.detach(), expected.detach())


@pytest.mark.ranks(4)
def test_split_weights_after_a_conversion():
    reference, batches = Stack(1), torch.randn(2, 2, 5, 5).double()
    model = apply_passes(copy.deepcopy(reference), [LOCAL, "tensor_parallel"])
    model.double()(batches[rank() // 2]).square().mean().backward()
    reference.double()(batches.flatten(0, 1)).square().mean().backward()
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_several_models_in_one_pass_take_their_own_ways(others, trial):
    choose, references = random.Random(trial), [Routed(), Routed()]
    small = "reduce_gradients", {"bucket_mb": 200 / 2**20}
    models = [apply_passes(copy.deepcopy(each), [LOCAL, *others, small]) for each in references]

    def loss(first, second, x, *routes):
        return first(second(first(x, routes[0]), routes[1]), routes[2]).tanh().mean()

    for _ in range(5):
        calls = [(torch.randn(2, 7), *(choose.sample(range(5), 2) for _ in range(3))) for _ in range(2)]
        loss(*models, *calls[rank()]).backward()
        (sum(loss(*references, *args) for args in calls) / 2).backward()
        for model, reference in zip(models, references):
            assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_a_gradient_that_a_weight_shares_with_an_activation(others):
    def forward(net, x):
        (hidden := net.layer(x)).register_hook(lambda grad: grad.mul_(0.1))
        return hidden + net.table

    model = Calling(forward, layer=nn.Linear(7, 7), table=nn.Parameter(torch.randn(2, 7)))
    check_replicas(model, others, [[[(x,) for x in torch.randn(2, 2, 7)]]])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("frozen", [False, True])
def test_weights_that_are_added_to_a_model_whose_parts_are_called(frozen):
    reference, batches = nn.Sequential(nn.Sequential(nn.Linear(4, 4))), torch.randn(2, 3, 4)
    model = apply_passes(copy.deepcopy(reference.requires_grad_(not frozen)), [LOCAL])
    for each, x in (model, batches[rank()]), (reference, batches):
        torch.manual_seed(1)
        each.append(nn.Linear(4, 2))
        for _ in range(2):
            each[1]((each[0] if frozen else each[0][0])(x)).square().mean().backward()
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
def test_gradients_that_only_another_replica_has_are_read_after_no_sync():
    reference, x = Routed(), torch.randn(2, 7)
    model = apply_passes(copy.deepcopy(reference), [LOCAL])
    with surgery.no_sync(model):
        model(x, [rank()]).sum().backward()
    (sum(reference(x, [index]).sum() for index in range(2)) / 2).backward()
    assert_same_gradients(model.double(), reference.double())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "model"])
def test_compiled_replicas_take_their_own_ways(others, whole):
    reference, calls = Routed(), [(torch.randn(2, 7), route) for route in ([1, 0], [2, 1])]
    model = apply_passes(copy.deepcopy(reference), [LOCAL, *others])
    for module in [model] if whole else model.blocks:
        module.compile(backend="aot_eager")
    model(*calls[rank()]).sum().backward()
    (sum(reference(*args).sum() for args in calls) / 2).backward()
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
def test_one_replica_makes_a_call_between_two_backward_passes():
    reference, batches = nn.Linear(4, 4), torch.randn(2, 3, 4)
    model = apply_passes(copy.deepcopy(reference), [LOCAL])
    for each, x in (model, batches[rank()]), (reference, batches):
        (loss := each(x).square().mean()).backward(retain_graph=True)
        for _ in range(rank()):
            each(x)
        loss.backward()
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
def test_replicas_whose_results_come_from_different_layers():
    class Exits(nn.Sequential):
        def forward(self, x, depth):
            return functools.reduce(lambda x, layer: layer(x), list(self)[:depth], x)

    calls = [(torch.randn(2, 4), depth) for depth in (2, 3)]
    check_replicas(Exits(*(nn.Linear(4, 4) for _ in range(3))), ["shard_weights"], [[calls]] * 2)


@pytest.mark.ranks(2)
def test_one_replica_may_evaluate_alone():
    model, x = apply_passes(nn.Linear(4, 4), [LOCAL]), torch.randn(2, 4)
    with torch.no_grad():
        for _ in range(rank()):
            assert_same(model(x), x @ model.weight.T + model.bias)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_replicas_with_different_weights_are_refused(others):
    torch.manual_seed(rank())
    model = apply_passes(nn.Linear(4, 4, bias=False), [LOCAL, *others])
    with pytest.raises(RuntimeError, match="Every rank needs the same weights"):
        model(torch.ones(1, 4))


@pytest.mark.ranks(2)
def test_what_cannot_be_averaged_is_refused():
    model = apply_passes(nn.Embedding(4, 4, sparse=True), [LOCAL])
    with pytest.raises(RuntimeError, match="sparse=False"):
        model(torch.tensor([rank()])).sum().backward()

    model = apply_passes(nn.Linear(4, 4), [LOCAL])
    model.bias.requires_grad_(bool(rank()))
    with pytest.raises(RuntimeError, match="out of step"):
        model(torch.ones(1, 4)).sum().backward()

    def forward(net, x):
        net.layer.weight.detach().clamp_(min=0)
        return net.layer(x)

    model = apply_passes(Calling(forward, layer=nn.Linear(4, 4)), [LOCAL, "shard_weights"])
    with pytest.raises(RuntimeError, match="written to a view"):
        model(torch.ones(1, 4))


@pytest.mark.parametrize(
    "passes, message",
    [
        (["shard_weights", LOCAL], "data_parallel must be applied before shard_weights"),
        (["data_parallel", LOCAL], "conflicts with itself"),
        ([("data_parallel", {"batch": "local", "dim": 1})], "takes no dim"),
        ([("data_parallel", {"batch": "Local"})], "local"),
    ],
)
def test_bad_options(passes, message):
    with pytest.raises(ValueError, match=message):
        apply_passes(nn.Linear(2, 2), passes)
