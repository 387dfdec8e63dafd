"""``prepare(trainer)`` on several ranks, against a plain ``Trainer`` in one process with the global batch."""

import random
import shutil
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from support.trainers import (
    LOCAL,
    SIZES,
    Streamed,
    assert_same_weights,
    fresh_accelerate,
    llama,
    padded,
    texts,
    weights_of,
)
from transformers import Trainer, TrainingArguments

from surgery import apply_passes
from surgery.comm import wire
from surgery.integrations import prepare

DEFAULTS = {
    "use_cpu": True,
    "max_steps": 4,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_strategy": "no",
    "include_num_input_tokens_seen": "non_padding",
    "disable_tqdm": True,
    "report_to": [],
}


def masked_model():
    """Its loss is a mean over its own batch's labels, whatever ``num_items_in_batch`` is."""
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return transformers.BertForMaskedLM(config)


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def with_dropout():
    model = llama()
    for layer in model.model.layers:
        layer.mlp.act_fn = torch.nn.Sequential(layer.mlp.act_fn, torch.nn.Dropout(0.3))
    return model


def accuracy(predicted):
    labels = predicted.label_ids
    right = (predicted.predictions.argmax(-1) == labels)[labels != -100]
    return {"accuracy": right.mean(), "samples": len(labels), "labels": labels[labels != -100].sum()}


def make_trainer(model, folder, batch=4, data=None, kind=Trainer, callbacks=None, **options):
    sizes = {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch}
    backend = {"ddp_backend": "gloo"} if dist.is_initialized() else {}
    args = TrainingArguments(str(folder), **DEFAULTS | sizes | backend | options)
    data = texts(13) if data is None else data
    trainer = kind(model, args, padded, data, texts(9, seed=1), compute_metrics=accuracy, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(folder, passes=None, mesh=None, make=llama, resume=None, **options):
    """The weights, and what was logged."""
    with fresh_accelerate():
        model = apply_passes(make(), passes, mesh=mesh) if passes else make()
        trainer = make_trainer(model, folder, **options)
        (prepare(trainer) if passes else trainer).train(resume)
        trainer.evaluate()
        assert not isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    unlike = "runtime", "per_second", "preparation", "train_loss", "flos"
    logs = [
        {name: value for name, value in entry.items() if not any(word in name for word in unlike)}
        for entry in trainer.state.log_history
    ]
    return weights_of(model), logs


def assert_same_run(runs, expected):
    for weights, logs in runs:
        assert logs == [pytest.approx(entry, rel=2e-4) for entry in expected[1]]
        assert_same_weights(weights, expected[0])


def on(pool, ranks, *args, **options):
    return pool.run(lambda: train(*args, **options), world_size=ranks)


def test_replicas_of_several_ranks_with_accumulation_and_a_short_last_batch(pool, tmp_path):
    options = {"gradient_accumulation_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    runs = on(pool, 4, tmp_path, [LOCAL, "ulysses"], {"data": 2, "ulysses": 2}, batch=2, **options)
    assert_same_run(runs, train(tmp_path, **options))


def test_a_model_that_ignores_the_token_count_and_batches_that_are_split(pool, tmp_path):
    options = {"make": masked_model, "data": texts(14), "accelerator_config": {"split_batches": True}}
    assert_same_run(on(pool, 3, tmp_path, [LOCAL], batch=5, **options), train(tmp_path, batch=5, **options))


def test_any_sizes_and_streams(pool, tmp_path, trial):
    chance = random.Random(trial)
    for kind in list, Streamed:
        ranks, batch = chance.randint(2, 4), chance.randint(1, 2)
        options = {
            "data": kind(texts(chance.randint(9, 20))[1:]),
            "gradient_accumulation_steps": chance.randint(1, 3),
            "dataloader_drop_last": chance.random() < 0.3,
            "label_smoothing_factor": chance.choice([0, 0.1]),
        }
        runs = on(pool, ranks, tmp_path, [LOCAL], batch=batch, **options)
        assert_same_run(runs, train(tmp_path, batch=batch * ranks, **options))


def test_one_replica_has_the_dropout_of_one_process_also_after_resuming_on_more_ranks(pool, tmp_path):
    expected = train(tmp_path, make=with_dropout)
    on(pool, 2, tmp_path, ["ulysses"], make=with_dropout, save_strategy="steps", save_steps=2)
    resumed = on(pool, 3, tmp_path, ["data_parallel"], make=with_dropout, resume=tmp_path / "checkpoint-2")
    assert_same_run(resumed, expected)


@pytest.mark.parametrize("make", [llama, with_lora])
def test_split_weights_resume_in_the_middle_of_an_epoch_on_other_ranks_and_passes(pool, tmp_path, make):
    options = {"make": make, "max_steps": 6, "save_strategy": "steps", "save_steps": 3}
    expected = train(tmp_path / "alone", **options)
    assert_same_run(on(pool, 2, tmp_path, [LOCAL, "shard_weights"], batch=2, **options), expected)
    saved = tmp_path / "checkpoint-6"
    loaded = (
        peft.PeftModel.from_pretrained(llama(), saved)
        if make is with_lora
        else transformers.AutoModelForCausalLM.from_pretrained(saved)
    )
    assert_same_weights(weights_of(loaded), expected[0])

    (saved / "trainer_state.json").unlink()  # as if the job had been killed while saving
    with pytest.raises(Exception, match="would skip or repeat samples"):
        on(pool, 4, tmp_path, [LOCAL], batch=2, resume=True, **options)
    shutil.rmtree(saved)
    assert_same_run(on(pool, 3, tmp_path, ["tensor_parallel"], resume=True, **options), expected)


def test_the_checkpoint_of_one_process_is_resumed_and_the_best_model_is_loaded(pool, tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    expected, resume = train(tmp_path, **options), tmp_path / "checkpoint-2"
    assert_same_run(
        on(pool, 2, tmp_path, [LOCAL, "shard_weights"], batch=2, resume=resume, **options), expected
    )


def generate(folder, batch, passes=None):
    with fresh_accelerate():
        torch.manual_seed(0)
        sizes = {"vocab_size": 31, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
        options = {"per_device_eval_batch_size": batch, "predict_with_generate": True}
        trainer = transformers.Seq2SeqTrainer(
            apply_passes(model, passes) if passes else model,
            transformers.Seq2SeqTrainingArguments(str(folder), **DEFAULTS | options),
            padded,
        )
        result = (prepare(trainer) if passes else trainer).predict(texts(6)[1:], max_length=10)
    return result.predictions.tolist(), result.metrics["test_loss"]


def test_a_subclass_that_generates_predicts_each_sample_once(pool, tmp_path):
    tokens, loss = generate(tmp_path, 4)
    assert pool.run(generate, tmp_path, 2, [LOCAL], world_size=2) == [(tokens, pytest.approx(loss))] * 2


@pytest.mark.ranks(2)
def test_accumulated_batches_share_one_reduction(tmp_path):
    sent = []
    for batches in 1, 3:
        with fresh_accelerate():
            options = {"max_steps": 1, "gradient_accumulation_steps": batches}
            trainer = prepare(make_trainer(apply_passes(llama(), [LOCAL]), tmp_path, batch=1, **options))
            with mock.patch.object(wire.dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                trainer.train()
        sent.append([call.args[0].numel() for call in all_reduce.call_args_list if call.args[0].numel() > 3])
    assert sent[0] == sent[1] != []


@pytest.mark.ranks(2)
def test_without_prepare_the_error_points_to_it(tmp_path):
    for data in texts(4), texts(16)[::4]:  # of different shapes, and of different values
        with (
            fresh_accelerate(),
            pytest.raises(RuntimeError, match=r'integrations\.prepare.*"batch": "local"'),
        ):
            make_trainer(apply_passes(llama(), ["ulysses"]), tmp_path, batch=1, data=data).train()


@pytest.mark.ranks(2)
def test_what_cannot_be_kept_exact_is_refused_on_all_ranks(tmp_path):
    model = apply_passes(llama(), ["shard_weights"])
    for name, value, message in [
        ("deepspeed", "config.json", "deepspeed can't be used"),
        ("fsdp", True, "fsdp can't be used"),
        ("auto_find_batch_size", dist.get_rank() == 1, "runs out of memory"),
        ("optim", "galore_adamw_layerwise", "steps during backward"),
        ("save_on_each_node", True, "all nodes share"),
        ("max_steps", 3 + dist.get_rank(), "disagree on max_steps"),
    ]:
        with fresh_accelerate():
            trainer = make_trainer(model, tmp_path)
            setattr(trainer.args, name, value)
            with pytest.raises((ValueError, RuntimeError), match=message):
                prepare(trainer)
            assert type(trainer) is Trainer and trainer.args.average_tokens_across_devices
    with fresh_accelerate(), pytest.raises(ValueError, match="no pass averages their gradients"):
        prepare(make_trainer(llama(), tmp_path))
    with pytest.raises(TypeError, match="takes a Trainer or an Accelerator"):
        prepare(model)
