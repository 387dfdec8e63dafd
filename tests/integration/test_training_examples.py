"""The training examples at a small size, killed and resumed on other ranks, against the untouched model."""

import os
import random
import runpy
import signal
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from helpers import assert_same
from support.trainers import fresh_accelerate, llama
from torch.optim.optimizer import register_optimizer_step_post_hook

import surgery
from surgery import RankError, RankPool

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = [f"w{number}" for number in range(28)]


def load(script):
    return runpy.run_path(str(EXAMPLES / script))


def run(script, arguments, killed_in_step=None):
    """The losses of all steps, also of those before a checkpoint."""
    steps = count(1)

    def die(*_):
        if next(steps) == killed_in_step:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        fresh_accelerate(),
        mock.patch("sys.argv", [script, *map(str, arguments), "--steps", "10", "--save-every", "4"]),
        register_optimizer_step_post_hook(die),
    ):
        return load(script)["main"]()


def check_kill_and_resume(pool, folder, script, arguments, before, after):
    """``before`` and ``after`` are the numbers of ranks and of replicas."""
    with (
        mock.patch.object(surgery, "apply_passes"),
        mock.patch.object(surgery, "from_local", lambda whole, *_, **__: whole),
        mock.patch.object(surgery.integrations, "prepare", lambda trainer: trainer),
    ):
        expected = run(script, [*arguments, "--output", folder / "alone"])
    assert len(expected) == 10 and expected[-1] < expected[0]

    arguments = [*arguments, "--output", folder / "run", "--replicas"]
    with RankPool(before[0], device="cpu", timeout=120) as doomed, pytest.raises(RankError, match="Killed"):
        doomed.run(run, script, [*arguments, before[1]], 6)
    assert [path.name[-1] for path in (folder / "run").iterdir()] == ["4"]
    # A run that started from the beginning would be killed again.
    for losses in pool.run(run, script, [*arguments, after[1]], 9, world_size=after[0]):
        assert losses == pytest.approx(expected, rel=2e-4)


@pytest.fixture
def small_language_model(tmp_path):
    """A folder for ``from_pretrained``, and a text file."""
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", "<end>", *WORDS])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    folder, chance = tmp_path / "model", random.Random(0)
    special = {"eos_token": "<end>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **special).save_pretrained(folder)
    llama(tie_word_embeddings=True, initializer_range=0.2).save_pretrained(folder)
    documents = (" ".join(WORDS[chance.randint(0, 9) :][: chance.randint(2, 12)]) for _ in range(38))
    (text := tmp_path / "text.txt").write_text("\n\n".join(documents))
    return folder, text


def test_fine_tuning_a_language_model(pool, tmp_path, small_language_model):
    folder, text = small_language_model
    arguments = [text, "--model", folder, "--length", 13, "--batch", 4, "--learning-rate", 0.01]
    check_kill_and_resume(pool, tmp_path, "fine_tune.py", arguments, (2, 1), (4, 2))
    ours, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / x) for x in ("run", "alone")
    )
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.ranks(2)
def test_packed_documents_do_not_attend_to_each_other(small_language_model):
    folder, text = small_language_model
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False)
    row = load("fine_tune.py")["packed"]([text], transformers.AutoTokenizer.from_pretrained(folder), 29)[1]
    starts = (row["position_ids"] == 0).nonzero().flatten().tolist()
    assert len(starts) > 2 and starts[0] == 0 and row["labels"][starts].eq(-100).all()
    with torch.no_grad():
        apart = [model(ids[None]).logits for ids in row["input_ids"].tensor_split(starts[1:])]
        surgery.apply_passes(model, ["ulysses", "lazy_masks", "shard_weights"])
        assert_same(model(**{name: x[None] for name, x in row.items()}).logits, torch.cat(apart, 1))


def test_training_a_unet_from_shards(pool, tmp_path):
    load("train_unet.py")["write_balls"](tmp_path / "volumes", count=7, size=12)
    arguments = ["--data", tmp_path / "volumes", "--channels", 4]
    check_kill_and_resume(pool, tmp_path, "train_unet.py", arguments, (3, 1), (4, 2))
