"""``prepare(trainer)`` with the subclasses, callbacks and used folders that real runs have."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from support.trainers import LOCAL, fresh_accelerate, llama
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from integration.test_trainer import assert_same_run, make_trainer, on, train, with_dropout
from surgery import apply_passes
from surgery.integrations import prepare

SAVING = {"save_strategy": "steps", "save_steps": 2}


class TakesMeans(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False


class CountsOnTheHost(Trainer):
    def _get_num_items_in_batch(self, batch_samples, device):
        return 0.3 * int(super()._get_num_items_in_batch(batch_samples, device))


class SavesMore(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            save_file({"step": torch.tensor(self.state.global_step)}, f"{output_dir}/more.safetensors")

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self.loaded = load_file(f"{resume_from_checkpoint}/more.safetensors")

    def evaluate(self):
        assert self.state.global_step == 4 and ("again" not in self.args.output_dir or self.loaded)
        return super().evaluate()


class SavesSome(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {k: x for k, x in self.model.state_dict().items() if "mlp" in k})


class LoadsByItself(Trainer):
    def get_train_dataloader(self, *_):
        return DataLoader(self.train_dataset, 2, collate_fn=self.data_collator)

    get_eval_dataloader = get_train_dataloader


class GoesBackByItself(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)).backward()
        return loss.detach()


class StopsOnTheLastRank(TrainerCallback):
    """As one does that watches the clock."""

    def __init__(self):
        self.is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1

    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = self.is_last and state.global_step == 2

    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop = self.is_last


@pytest.mark.parametrize(
    "options",
    [{"kind": TakesMeans}, {"kind": CountsOnTheHost}, {"eval_use_gather_object": True}],
    ids=["means", "counts", "objects"],
)
def test_other_ways_to_count_and_gather(pool, tmp_path, options):
    options = {**options, "eval_strategy": "steps", "eval_steps": 2}
    assert_same_run(on(pool, 2, tmp_path, [LOCAL], batch=2, **options), train(tmp_path, **options))


def test_a_subclass_saves_and_loads_in_its_own_way(pool, tmp_path):
    options, saved = {"kind": SavesMore, **SAVING}, tmp_path / "checkpoint-2"
    expected = train(tmp_path / "alone", **options)
    on(pool, 2, tmp_path, ["shard_weights"], **options)
    assert_same_run(on(pool, 2, tmp_path / "again", ["ulysses"], resume=saved, **options), expected)

    (weights, _), _ = on(pool, 2, tmp_path, ["shard_weights"], kind=SavesSome, max_steps=2, **SAVING)
    some = {name: weight for name, weight in weights.items() if "mlp" in name}
    torch.testing.assert_close(load_file(saved / "model.safetensors"), some)


def test_a_callback_that_asks_on_one_rank(pool, tmp_path):
    options = {"callbacks": [StopsOnTheLastRank]}
    assert_same_run(on(pool, 2, tmp_path, [LOCAL], batch=2, **options), train(tmp_path / "alone", **options))
    assert (tmp_path / "checkpoint-2" / "trainer_state.json").exists()


def test_a_folder_that_an_earlier_run_has_used_and_a_state_that_is_cut_off(pool, tmp_path):
    expected = train(tmp_path / "alone", **SAVING)
    for earlier, later in ("shard_weights", "ulysses"), ("ulysses", "shard_weights"):
        on(pool, 2, tmp_path, [earlier], learning_rate=0.5, max_steps=2, **SAVING)
        on(pool, 2, tmp_path, [later], **SAVING)
        (tmp_path / "checkpoint-4" / "trainer_state.json").write_text('{"best_global_step": nu')
        assert_same_run(on(pool, 2, tmp_path, [later], resume=True), expected)


def test_dropout_goes_on_from_the_checkpoint_of_one_process(pool, tmp_path):
    expected = train(tmp_path, make=with_dropout, **SAVING)
    resumed = on(pool, 2, tmp_path, ["ulysses"], make=with_dropout, resume=tmp_path / "checkpoint-2")
    assert_same_run(resumed, expected)


@pytest.mark.ranks(2)
def test_inputs_of_one_replica_and_a_resume_on_one_rank_are_refused(tmp_path):
    with fresh_accelerate():
        trainer = make_trainer(apply_passes(llama(), [LOCAL]), tmp_path, include_for_metrics=["inputs"])
        trainer.args.batch_eval_metrics = True
        with pytest.raises(ValueError, match="only one replica's inputs"):
            prepare(trainer)
        trainer.args.batch_eval_metrics = False
        with pytest.raises((ValueError, RuntimeError), match="disagree on the checkpoint"):
            prepare(trainer).train("checkpoint-2" if dist.get_rank() else None)


@pytest.mark.ranks(2)
def test_a_subclass_that_bypasses_the_accelerator_is_refused_among_replicas(tmp_path):
    for kind, method, message in [
        (LoadsByItself, "train", "not divided among the replicas"),
        (LoadsByItself, "evaluate", "not divided among the replicas"),
        (GoesBackByItself, "train", r"accelerator\.backward"),
    ]:
        with fresh_accelerate(), pytest.raises((TypeError, RuntimeError), match=message):
            getattr(prepare(make_trainer(apply_passes(llama(), [LOCAL]), tmp_path, kind=kind)), method)()
    with fresh_accelerate():
        prepare(make_trainer(apply_passes(llama(), ["ulysses"]), tmp_path, kind=LoadsByItself)).train()
