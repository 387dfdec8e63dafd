"""``chunk_tokens`` under the passes that shard."""

import copy
import random
from functools import partial

import pytest
import torch
from helpers import assert_same, rank
from programs import seeds
from support.chunk_tokens import CHUNKED, WIDE, WORDS, Tiny, batch, check_training, flat_loss, was_chunked

import surgery
from surgery.layers.linear import ROWS
from surgery.sharding.tensor import full_tensor


def shifted(logits, labels):
    weights = torch.linspace(0.5, 2, WORDS)
    scores = torch.tanh(logits[:, :-1] / 3) * 3
    return flat_loss(scores.contiguous(), labels[:, 1:].contiguous(), weight=weights, label_smoothing=0.1)


MESHES = {
    "ulysses": {"ulysses": 4},
    "ulysses+ring": {"ulysses": 2, "ring": 2},
    "data_parallel+ulysses": {"data": 2, "ulysses": 2},
    "data_parallel": {"data": 4},
    "tensor_parallel": {"tensor": 4},
    "tensor_parallel+ulysses": {"tensor": 2, "ulysses": 2},
    "data_parallel+tensor_parallel": {"data": 2, "tensor": 2},
    "ulysses+shard_weights": {"ulysses": 4},
    "data_parallel+ring+shard_weights": {"data": 2, "ring": 2},
}


def trains(names, loss, reentrant, is_first, is_outside=False, samples=2, length=19):
    torch.manual_seed(0)
    ids, labels = batch(samples, length)
    passes = [CHUNKED, *names.split("+")] if is_first else [*names.split("+"), CHUNKED]

    def step(model):
        return loss(model(ids)[1], labels) if is_outside else model(ids, labels)[0]

    most = check_training(
        model := Tiny(loss, reentrant), step, passes, times=1 + ("tensor" in names), mesh=MESHES[names]
    )
    return most, model


def trains_in_chunks(names, *options):
    most, model = trains(names, *options, length=37)
    parts = MESHES[names].get("tensor", 1)
    assert was_chunked(most, WIDE // parts, WORDS // parts), most
    reports = surgery.report(model).passes
    assert not any(each.gathers for each in reports)
    assert parts == 1 or any(each.matched.get("blocks.0.down") == ROWS for each in reports)


@pytest.mark.parametrize("names", MESHES)
def test_it_composes(pool, names):
    pool.run(trains_in_chunks, names, flat_loss, None, False)
    pool.run(trains_in_chunks, names, flat_loss, False, True, True)


def random_training(seed):
    choose = random.Random(seed)
    options = [flat_loss, shifted, partial(flat_loss, reduction="none")], [None, False, True], [0, 1], [0, 1]
    sizes = choose.randint(1, 3), choose.choice([3, 4, 7, 18])
    trains(choose.choice(sorted(MESHES)), *map(choose.choice, options), *sizes)


def test_random_meshes_and_lengths(pool, trial):
    for seed in seeds(4, trial, 182):
        pool.run(random_training, seed)


def replicas_train(passes, reentrant):
    """One replica has too few tokens for chunks."""
    torch.manual_seed(0)
    reference, batches = copy.deepcopy(model := Tiny(reentrant=reentrant)), [batch(1, 3), batch(2, 9)]
    surgery.apply_passes(model, [("data_parallel", {"batch": "local"}), *passes, CHUNKED])
    (sum(reference(*each)[0] for each in batches) / 2).backward()
    ids, labels = batches[rank()]
    flat_loss(model(ids)[1], labels).backward()
    for actual, expected in zip(model.parameters(), reference.parameters()):
        assert_same(full_tensor(actual.grad), expected.grad, floor=1e-2)


@pytest.mark.parametrize(("passes", "reentrant"), [([], True), (["shard_weights"], False)])
def test_replicas_with_a_loss_outside(pool, passes, reentrant):
    pool.run(replicas_train, passes, reentrant, world_size=2)


def frees_gathered_weights():
    model, saved = surgery.apply_passes(Tiny(), ["shard_weights", CHUNKED]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(*batch())
    whole = [x for x in saved if type(x) is torch.Tensor and x.ndim == 2 and {WIDE, WORDS} & {*x.shape}]
    assert whole and not any(x.untyped_storage().nbytes() for x in whole)


def test_fully_sharded_weights_are_not_kept_for_the_backward_pass(pool):
    pool.run(frees_gathered_weights, world_size=2)


def test_verify_compares_the_logits():
    assert surgery.verify(Tiny(), ["ulysses", CHUNKED], batch(), world_size=2, gradients=True)


def collectives(tokens):
    torch.manual_seed(0)
    model = surgery.apply_passes(Tiny(), ["ulysses", ("chunk_tokens", {"tokens": tokens})])
    with torch.profiler.profile() as profile:
        model(*batch(1, 64))[0].backward()
    return sum(event.name.startswith("gloo:") for event in profile.events())


def test_more_chunks_send_no_more(pool):
    assert pool.run(collectives, 2, world_size=2) == pool.run(collectives, 32, world_size=2) != [0, 0]


def reads_logits(passes, is_alone):
    torch.manual_seed(0)
    expected = copy.deepcopy(model := Tiny())(*batch())[1].detach()
    surgery.apply_passes(model, [*passes, CHUNKED])
    (loss, logits), (_, unread) = model(*batch()), model(*batch())
    if rank() == 0 or not is_alone:
        assert torch.equal(logits.argmax(-1), expected.argmax(-1))
        assert_same(logits.detach(), expected)
    loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        unread.sum()


@pytest.mark.parametrize(
    ("passes", "is_alone"),
    [(["ulysses"], True), (["tensor_parallel"], False), (["ulysses", "shard_weights"], False)],
)
def test_reading_the_logits(pool, passes, is_alone):
    pool.run(reads_logits, passes, is_alone, world_size=2)
