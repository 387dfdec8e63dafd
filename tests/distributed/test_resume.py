"""Resuming training: ``torch.distributed.checkpoint``, and optimizer state however it is loaded."""

import copy
import io
import random
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_same, rank
from support.checkpoint import IDS, Model, assert_state, empty_model
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from surgery import apply_passes, undo
from surgery.comm.group import Group, Role
from surgery.sharding import tensor as tensors
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import layouts_of

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
    "adam": partial(torch.optim.Adam, lr=1e-2, eps=1e-3, amsgrad=True),
    "foreach": partial(torch.optim.AdamW, lr=1e-2, eps=1e-3, foreach=True),
    "fused": partial(torch.optim.AdamW, lr=1e-2, eps=1e-3, fused=True),
}
TENSOR, STAGES, SHARDS = ["tensor_parallel"], ["pipeline_parallel"], ["shard_weights"]


def started(passes, optimizer, seed=0):
    torch.manual_seed(seed)
    model = Model()
    model.blocks[-1].down = nn.Sequential(nn.Linear(32, 1), nn.Linear(1, 16))  # with dims of size 1
    model = apply_passes(model, passes) if passes else model
    return model, OPTIMIZERS[optimizer](model.parameters())


def step(model, optimizer):
    (model(IDS) - model.steps).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_of(run):
    return dict(zip(["model", "optimizer"], get_state_dict(*run)))


def restore(run, folder):
    dcp.load(state := state_of(run), checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def assert_sharded_alike(optimizer):
    assert optimizer.state
    for weight, state in optimizer.state.items():
        assert all(layouts_of(x) == layouts_of(weight) for x in state.values() if x.ndim)


def assert_goes_on(run, optimizer, steps_done):
    reference = started([], optimizer)
    for _ in range(steps_done):
        step(*reference)
    for _ in range(2):
        step(*reference), step(*run)
        assert_sharded_alike(run[1])
    for weight, expected in zip(run[0].parameters(), reference[0].parameters()):
        assert_same(tensors.full_tensor(weight.detach()), expected.detach(), floor=0.1)


@contextmanager
def nothing_sent():
    with mock.patch.object(tensors, "move", side_effect=AssertionError("shards were exchanged")):
        yield


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("before", "after", "optimizer"),
    [
        (SHARDS, TENSOR, "fused"),
        (TENSOR + STAGES, ["data_parallel", *SHARDS], "foreach"),
        (STAGES, TENSOR + STAGES, "sgd"),
        (["data_parallel", *TENSOR, *SHARDS], [], "adam"),
        ([], ["data_parallel", *SHARDS, *STAGES], "fused"),
    ],
)
def test_training_goes_on_under_other_passes(before, after, optimizer, tmp_path):
    first, second = started(before, optimizer), started(after, optimizer, seed=1)
    step(*first)
    with nothing_sent():
        dcp.save(state_of(first), checkpoint_id=tmp_path)
        restore(second, tmp_path)
    assert_goes_on(second, optimizer, 1)


def _save(passes, folder):
    step(*(run := started(passes, "foreach")))
    dcp.save(state_of(run), checkpoint_id=folder)


def _resume(passes, folder):
    restore(run := started(passes, "foreach", seed=1), folder)
    assert_goes_on(run, "foreach", 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_training_goes_on_with_another_number_of_ranks(pool, tmp_path):
    pool.run(_save, TENSOR, tmp_path, world_size=3)
    pool.run(_resume, SHARDS, tmp_path, world_size=2)
    _resume([], tmp_path)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", [SHARDS, TENSOR + STAGES])
@pytest.mark.parametrize("writer", [False, True])
def test_async_save_keeps_the_values_that_it_was_called_with(passes, writer, tmp_path):
    first, second = started(passes, "adam"), started(STAGES, "adam", seed=1)
    step(*first)
    target = {"storage_writer": dcp.FileSystemWriter(tmp_path)} if writer else {"checkpoint_id": tmp_path}
    group = dist.new_group(backend="gloo")
    with nothing_sent():
        saving = dcp.async_save(state_of(first), process_group=group, **target)
    step(*first)
    saving.result()
    dist.barrier()
    dist.destroy_process_group(group)
    restore(second, tmp_path)
    assert_goes_on(second, "adam", 1)


@pytest.mark.ranks(2)
def test_an_empty_model_is_filled_in_its_shards(tmp_path):
    dcp.save((reference := Model()).state_dict(), checkpoint_id=tmp_path)
    model = apply_passes(empty_model(), SHARDS)
    with nothing_sent():
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
        model.load_state_dict(state, assign=True)
    assert layouts_of(model.blocks[0].up.weight)
    assert_state(undo(model).state_dict(), reference.state_dict())


@pytest.mark.ranks(4)
def test_any_layout_loads_from_any_other(trial, tmp_path):
    choices, context, world = random.Random(trial), Context(), Group.world()

    def layout(group, shape):
        dim = choices.randrange(len(shape))
        periods = choices.choice([n for n in (1, 2, 3) if shape[dim] % n == 0])
        period, count = shape[dim] // periods, group.size * choices.randint(1, 2)
        bounds = sorted(choices.randint(0, period) for _ in range(count - 1))
        return Layout(group, dim, (0, *bounds, period), periods)

    def sharded(x):
        return tensors.distribute(x, layout(world.with_role(Role.FEATURES), x.shape), context)

    shapes = [[choices.randint(1, 12) for _ in range(choices.randint(1, 3))] for _ in range(30)]
    values = {str(index): torch.randn(shape) for index, shape in enumerate(shapes)}
    dcp.save({name: sharded(x) for name, x in values.items()}, checkpoint_id=tmp_path)
    dcp.load(loaded := {name: sharded(x * 0) for name, x in values.items()}, checkpoint_id=tmp_path)
    assert_state({name: x.full_tensor() for name, x in loaded.items()}, values)


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


@pytest.mark.ranks(2)
def test_a_shard_that_one_rank_would_pickle_is_refused(tmp_path):
    model = apply_passes(Model(), SHARDS)
    with pytest.raises(dcp.CheckpointException, match="would be gathered for pickling"):
        dcp.save({"held": Holder(model.head.weight.detach())}, checkpoint_id=tmp_path)


def pickled(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("before", "after", "optimizer", "transport"),
    [
        (SHARDS, TENSOR + STAGES, "fused", pickled),
        (TENSOR + STAGES, SHARDS, "foreach", copy.copy),
        (SHARDS, TENSOR + STAGES, "sgd", copy.copy),
        (TENSOR, [], "adam", copy.copy),
    ],
)
def test_loaded_state_is_sharded_like_its_weight(before, after, optimizer, transport):
    first, second = started(before, optimizer), started(after, optimizer, seed=1)
    step(*first)
    second[0].load_state_dict(pickled(first[0].state_dict()))
    second[1].load_state_dict(transport(first[1].state_dict()))
    assert_sharded_alike(second[1])
    assert_goes_on(second, optimizer, 1)


@pytest.mark.ranks(2)
def test_a_full_state_dict_goes_through_the_first_rank():
    first, second = started(SHARDS, "adam"), started(TENSOR, "adam", seed=1)
    step(*first)
    state = get_state_dict(*first, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    assert rank() == 0 or state == ({}, {})
    with nothing_sent():
        model, optimizer = pickled(state)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(second[0], model, options=options)
    set_optimizer_state_dict(*second, optimizer, options=options)
    assert_sharded_alike(second[1])
    assert_goes_on(second, "adam", 1)


@pytest.mark.ranks(2)
def test_the_state_follows_passes_that_come_and_go():
    step(*(run := started([], "fused")))
    apply_passes(run[0], SHARDS)
    assert_goes_on(run, "fused", 1)
    undo(run[0])
    assert_goes_on(run, "fused", 3)
