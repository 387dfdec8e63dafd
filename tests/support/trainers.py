"""Small runs of transformers' ``Trainer`` and accelerate's ``Accelerator``, on any number of ranks."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

from surgery.sharding.tensor import full_tensor

LOCAL = "data_parallel", {"batch": "local"}
SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


@contextmanager
def fresh_accelerate():
    """It keeps its state in the process and the environment, and the ranks outlive a test."""
    threads = torch.get_num_threads()
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            torch.set_num_threads(threads)


def llama(**options):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **options))


def texts(count, seed=0):
    """They differ in length and in their number of labels, and the first has none."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(1, 31, (5 + index % 4,), generator=generator) for index in range(count)]
    hidden = [9 if not index else index % 3 for index in range(count)]
    return [
        {"input_ids": row, "labels": torch.where(torch.arange(len(row)) < first, -100, row)}
        for row, first in zip(rows, hidden)
    ]


def padded(samples):
    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    ids, labels = ([sample[name] for sample in samples] for name in ("input_ids", "labels"))
    labels = pad(labels, -100) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": pad(ids, 0), "attention_mask": pad(ids, 0).ne(0).long(), "labels": labels}


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def weights_of(model):
    return {name: full_tensor(weight.detach()).clone() for name, weight in model.named_parameters()}


def assert_same_weights(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
