"""``ReplicaLoader``: the same data within a replica, and the global batches of one process."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, device_type, rank
from stacks import Stack
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from surgery import apply_passes
from surgery.training import ReplicaLoader

LOCAL = "data_parallel", {"batch": "local"}


class Noisy(Dataset):
    """A sample is its index, and a draw from each generator that a transform might use."""

    def __init__(self, length):
        self.length, self.own = length, [np.random.RandomState(), np.random.default_rng()]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        draws = torch.rand((), device="cpu").item(), random.random(), np.random.rand()
        return torch.tensor([index, *draws, *(each.random() for each in self.own)], device="cpu")


class NoisyStream(IterableDataset):
    def __init__(self, length):
        self.indices = range(length)

    def __iter__(self):
        for index in random.sample(self.indices, len(self.indices)):
            yield torch.tensor([index, torch.rand((), device="cpu").item(), np.random.rand()], device="cpu")


def take_every_other(worker):
    """As torch's manual divides a stream among the workers."""
    info = get_worker_info()
    info.dataset.indices = info.dataset.indices[worker :: info.num_workers]


def model_with(replicas):
    passes = [LOCAL, "ulysses"] if replicas > 1 else ["ulysses"]
    return apply_passes(Stack(1, dim=8, heads=2), passes, mesh={"data": replicas, "ulysses": -1})


def seed_apart():
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(rank() + 1)


def global_batches(loader, most=None):
    """Checks that the ranks of a replica got the same, and joins the replicas' shares."""
    joined = []
    for batch in loader:
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, (loader.replica.index, batch[: len(batch) * bool(loader.weight)]))
        shares = dict(everyone)
        assert all(own.equal(shares[index]) for index, own in everyone)
        joined.append(torch.cat([shares[index] for index in sorted(shares)]))
        if len(joined) == most:
            break
    return joined


def assert_equal_batches(actual, expected):
    assert [batch.tolist() for batch in actual] == [batch.tolist() for batch in expected]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_were_seeded_apart_get_the_batches_of_one_replica(workers):
    one, two = model_with(1), model_with(2)
    seed_apart()
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    reference = ReplicaLoader(DataLoader(Noisy(8), 4, shuffle=True), one)
    loader = ReplicaLoader(DataLoader(Noisy(8), 4, shuffle=True, **options), two)
    assert (loader.replica.index, loader.replica.count, len(loader)) == (rank() // 2, 2, 2)
    epochs = [global_batches(loader) for _ in range(2)]
    for batches in epochs:
        assert_equal_batches(batches, global_batches(reference))
    first, second = map(torch.cat, epochs)
    assert sorted(first[:, 0].tolist()) == [*range(8)] and not first[:, 0].equal(second[:, 0])
    assert len(torch.cat([first, second])[:, 1:].unique()) == 2 * 8 * 5


@pytest.mark.ranks(2)
def test_a_stream_that_its_workers_divide():
    one, two = model_with(1), model_with(2)
    seed_apart()
    plain = DataLoader(NoisyStream(7), 2, num_workers=2, worker_init_fn=take_every_other)
    batches = global_batches(ReplicaLoader(plain, two, uneven=True))
    assert sorted(torch.cat(batches)[:, 0].tolist()) == [*range(7)]
    assert_equal_batches(batches, global_batches(ReplicaLoader(plain, one)))


def random_loader(chance):
    length, size, drop_last = chance.randint(1, 20), chance.randint(1, 7), chance.random() < 0.3
    dataset = Noisy(length)
    return chance.choice(
        [
            DataLoader(dataset, size, shuffle=True, drop_last=drop_last),
            DataLoader(dataset, size, sampler=WeightedRandomSampler(range(1, length + 1), 9)),
            DataLoader(dataset, batch_sampler=BatchSampler(RandomSampler(dataset), size, drop_last)),
            DataLoader(NoisyStream(length), size, drop_last=drop_last),
        ]
    )


@pytest.mark.ranks(4)
def test_any_loader_resumes_anywhere_on_any_number_of_replicas(trial):
    models, chance = [model_with(count) for count in (1, 2, 4)], random.Random(trial)
    seed_apart()
    for _ in range(12):
        plain = random_loader(chance)
        whole, before = (
            ReplicaLoader(plain, x, seed=5, uneven=True) for x in (models[0], chance.choice(models))
        )
        first, second = global_batches(whole), global_batches(whole)
        assert isinstance(plain.dataset, IterableDataset) or len(first) == len(plain) == len(before)
        if first:
            taken = global_batches(before, chance.randint(1, len(first)))
            after = ReplicaLoader(plain, chance.choice(models), uneven=True)
            after.load_state_dict(before.state_dict())
            while after.epoch < 2:
                taken += global_batches(after)
            assert_equal_batches(taken, first + second)


@pytest.mark.ranks(3)
def test_weighted_losses_give_the_gradient_of_a_batch_that_is_shared_unevenly():
    reference = Stack(1, dim=8, heads=2)
    torch.manual_seed(0)
    model, data = apply_passes(Stack(1, dim=8, heads=2), [LOCAL]), torch.randn(6, 3, 5)
    loader = ReplicaLoader(DataLoader(data, 4), model, uneven=True)
    for own, whole in zip(loader, data.split(4), strict=True):
        (model(own).square().mean() * loader.weight).backward()
        reference(whole).square().mean().backward()
    for weight, expected in zip(model.parameters(), reference.parameters()):
        assert_same(weight.grad, expected.grad, floor=1e-2)


@pytest.mark.ranks(4)
def test_slices_of_a_device_mesh_are_replicas():
    mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("ulysses", "ddp"))
    model = apply_passes(Stack(1, dim=8, heads=2), ["ulysses"], mesh=mesh["ulysses"])
    loader = ReplicaLoader(DataLoader(range(8), 2), model, per_replica=True)
    assert [batch.tolist() for batch in loader] == [
        [at + rank() % 2 * 2 for at in x] for x in ([0, 1], [4, 5])
    ]


def test_loading_uses_the_random_numbers_that_a_plain_loader_does():
    after = []
    for loader in DataLoader(range(4), 2), ReplicaLoader(DataLoader(Noisy(4), 2, shuffle=True), Stack(1)):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        list(loader)
        after.append((torch.rand(()).item(), random.random(), np.random.rand()))
    assert after[0] == after[1]


@pytest.mark.ranks(2)
def test_what_would_not_give_the_global_batch_is_refused_on_all_ranks():
    model, data = model_with(2), range(9)
    for loader, message in [
        (DataLoader(data, 3, drop_last=True), "can't share a batch of 3"),
        (DataLoader(data, 4), "can't share a batch of 1"),
        (DataLoader(data, 2, sampler=DistributedSampler(data) if rank() else None), "DistributedSampler"),
        (DataLoader(range(8 + 2 * rank()), 2), "disagree on the loader"),
        (DataLoader(data, None), "needs per_replica"),
        (data, "expected a DataLoader"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            ReplicaLoader(loader, model)
    with pytest.raises(ValueError, match="can't share a batch of 1"):
        list(ReplicaLoader(DataLoader(NoisyStream(5), 2), model))


class Shuffled(IterableDataset):
    """As a sampler or a stream, with a generator that nobody has seeded."""

    def __init__(self):
        self.chance = np.random.default_rng()

    def __iter__(self):
        return iter(self.chance.permutation(12).tolist())


@pytest.mark.ranks(2)
def test_an_order_that_comes_from_a_generator_of_its_own():
    for plain in DataLoader(range(12), 4, sampler=Shuffled()), DataLoader(Shuffled(), 4):
        batches = global_batches(ReplicaLoader(plain, model_with(2)))
        assert sorted(int(index) for batch in batches for index in batch) == [*range(12)]


@pytest.mark.ranks(2)
def test_a_loop_that_takes_exactly_the_batches_of_an_epoch_moves_on():
    counted, whole = (ReplicaLoader(DataLoader(range(12), 4, True), model_with(2), seed=1) for _ in range(2))
    for _ in range(3):
        taken = [batch.tolist() for _, batch in zip(range(len(counted)), counted)]
        assert taken == [batch.tolist() for batch in whole]
