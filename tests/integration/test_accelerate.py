"""``prepare(accelerator)`` on several ranks, against a plain ``Accelerator`` with the global batch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from stacks import Stack
from support.trainers import (
    LOCAL,
    Streamed,
    assert_same_weights,
    fresh_accelerate,
    llama,
    padded,
    texts,
    weights_of,
)
from torch.utils.data import DataLoader

from surgery import RankError, apply_passes
from surgery.integrations import prepare


def samples(count):
    return list(torch.randn(count, 6, 5, generator=torch.Generator().manual_seed(1)))


def train(folder, passes=None, mesh=None, batch=4, kind=list, resume=False, split=False, **options):
    """An ordinary loop of two epochs, which saves in the first. Returns the weights and the metrics."""
    with fresh_accelerate():
        torch.manual_seed(0)
        model, data = Stack(2, dim=8, heads=2), samples(13)
        config = DataLoaderConfiguration(use_seedable_sampler=True, split_batches=split)
        accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=2, dataloader_config=config, **options
        )
        if passes:
            assert prepare(accelerator) is accelerator
            apply_passes(model, passes, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
        loaders = DataLoader(kind(data), batch, shuffle=kind is list), DataLoader(data[:9], batch)
        prepared, optimizer, loader, checks = accelerator.prepare(model, optimizer, *loaders)
        period = 1 if split else accelerator.num_processes
        scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer.optimizer, period, 0.8))
        assert prepared is model
        if resume:
            accelerator.load_state(folder)
        for epoch in range(2):
            skipped = 2 * (resume and not epoch)
            for step, x in enumerate(
                accelerator.skip_first_batches(loader, 2) if skipped else loader, skipped
            ):
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).square().mean())
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.3)
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
                if (epoch, step) == (0, 1):
                    accelerator.save_state(folder)
        outputs, firsts = [], []
        for x in checks:
            with torch.no_grad():
                outputs.append(accelerator.gather_for_metrics({"mean": model(x).mean((1, 2))})["mean"])
            firsts += accelerator.gather_for_metrics(x[:, 0, 0].tolist())
        assert firsts == [x[0, 0].item() for x in data[:9]]
        return weights_of(model) | {"outputs": torch.cat(outputs)}


def assert_same_on(pool, ranks, expected, *args, tolerance=2e-5, **options):
    for weights in pool.run(lambda: train(*args, **options), world_size=ranks):
        assert_same_weights(weights, expected, tolerance)


def test_a_loop_equals_one_process_and_resumes_on_other_ranks(pool, tmp_path):
    expected = train(tmp_path / "alone")
    passes, mesh = [LOCAL, "ulysses", "shard_weights"], {"data": 2, "ulysses": 2}
    assert_same_on(pool, 4, expected, tmp_path, passes, mesh, batch=2)
    with pytest.raises(RankError, match="its schedule would change"):
        assert_same_on(pool, 3, expected, tmp_path, ["tensor_parallel"], resume=True)
    assert_same_on(pool, 2, expected, tmp_path, [LOCAL, "shard_weights"], batch=2, resume=True)
    assert_same_on(pool, 3, expected, tmp_path / "alone", ["tensor_parallel"], resume=True)


@pytest.mark.ranks(2)
def test_a_state_is_saved_over_that_of_other_passes_and_a_save_fails(tmp_path):
    for seed, name in enumerate(["shard_weights", "ulysses", "shard_weights"]):
        with fresh_accelerate():
            torch.manual_seed(seed)
            model = apply_passes(Stack(2, dim=8, heads=2), [name])
            accelerator, expected = prepare(Accelerator(cpu=True), model), weights_of(model)
            accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
            accelerator.save_state(tmp_path)
            accelerator.load_state(tmp_path)
            assert_same_weights(weights_of(model), expected, 0)
            if seed == 2:
                failing = mock.patch("torch.distributed.checkpoint.save", side_effect=OSError("no space"))
                with failing, pytest.raises(OSError, match="no space"):
                    accelerator.save_state(tmp_path)
                with pytest.raises(ValueError, match="did not finish"):
                    accelerator.load_state(tmp_path)


def test_a_stream_whose_batches_are_split(pool, tmp_path):
    expected = train(tmp_path / "alone", kind=Streamed)
    assert_same_on(pool, 3, expected, tmp_path, [LOCAL, "shard_weights"], kind=Streamed, split=True)
    assert_same_on(pool, 4, expected, tmp_path, [LOCAL], kind=Streamed, split=True, resume=True)


def test_mixed_precision(pool, tmp_path):
    expected = train(tmp_path / "alone", mixed_precision="bf16")
    assert_same_on(pool, 2, expected, tmp_path, ["ulysses"], mixed_precision="bf16", tolerance=5e-3)


@pytest.mark.ranks(4)
def test_each_replica_counts_once():
    with fresh_accelerate():
        model = apply_passes(Stack(1, dim=8, heads=2), [LOCAL, "ulysses"], mesh={"data": 2, "ulysses": 2})
        accelerator = prepare(Accelerator(cpu=True), model)
        index = accelerator.process_index
        assert (index, accelerator.num_processes) == (dist.get_rank() // 2, 2)
        assert accelerator.is_main_process == (dist.get_rank() == 0)
        own = torch.tensor(index + 1.0)
        assert accelerator.gather({"x": own})["x"].tolist() == [1, 2]
        assert [accelerator.reduce(own, kind).item() for kind in ("sum", "mean", "max")] == [3, 1.5, 2]
        with accelerator.split_between_processes([1, 2, 3]) as part:
            assert part == [[1, 2], [3]][index]
        if dist.get_rank() == 3:
            accelerator.set_trigger()
        assert accelerator.check_trigger() and not accelerator.check_trigger()
        with pytest.raises(ValueError, match="pad them first"):
            accelerator.gather(torch.zeros(1, 1 + index))


@pytest.mark.ranks(4)
def test_the_recipe_for_averaging_over_tokens():
    reference, data = llama(), texts(4)
    reference(**padded(data)).loss.backward()
    with fresh_accelerate():
        model = apply_passes(llama(), [LOCAL, "ring"], mesh={"data": 2, "ring": 2})
        accelerator = prepare(Accelerator(cpu=True), model)
        (batch,) = accelerator.prepare(DataLoader(data, 2, collate_fn=padded))
        total = accelerator.gather(batch["labels"][:, 1:].ne(-100).sum()).sum()
        accelerator.backward(model(**batch, num_items_in_batch=total).loss * accelerator.num_processes)
    assert_same_weights(*([weight.grad for weight in each.parameters()] for each in (model, reference)))


@pytest.mark.ranks(2)
def test_what_cannot_be_kept_exact_is_refused_on_all_ranks():
    model = apply_passes(Stack(1, dim=8, heads=2), [LOCAL])
    with fresh_accelerate():
        with pytest.raises(ValueError, match="dispatch_batches"):
            prepare(Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True)))
        (late := Accelerator(cpu=True)).prepare(DataLoader(samples(2)))
        with pytest.raises(ValueError, match="call prepare before"):
            prepare(late, model)
        with pytest.raises(RuntimeError, match=r"call prepare\(accelerator, model\)"):
            prepare(Accelerator(cpu=True)).prepare(DataLoader(samples(2)))
        with pytest.raises(ValueError, match=r"would not average 1\.weight"):
            prepare(Accelerator(cpu=True), torch.nn.Sequential(model, torch.nn.Linear(5, 1)))

        accelerator = prepare(Accelerator(cpu=True), model)
        for x in accelerator.prepare(DataLoader(samples(3), 2)):
            total = accelerator.gather(torch.tensor(len(x))).sum()
            with pytest.raises(ValueError, match="drop_last=True"):
                accelerator.backward(model(x).sum() / total)
