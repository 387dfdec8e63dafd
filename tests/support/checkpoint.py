"""What the tests in the files named ``test_checkpoint.py`` share."""

import json
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from surgery import empty_weights, load_checkpoint
from surgery.checkpoint import reading

IDS = torch.arange(12, device="cpu").view(2, 6)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return x + self.down(F.gelu(self.up(x)))


class Model(nn.Module):
    """With tied weights, a scalar buffer, and a buffer that no checkpoint has."""

    def __init__(self, width=16, depth=4):
        super().__init__()
        self.embedding = nn.Embedding(12, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 12, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("steps", torch.randint(100, ()))
        self.register_buffer("table", torch.arange(float(width)).cos(), persistent=False)

    def forward(self, ids):
        x = self.embedding(ids.to(self.table.device)) + self.table
        for block in self.blocks:
            x = block(x)
        return self.head(x) + self.steps


def empty_model(**options):
    with empty_weights():
        return Model(**options)


def load(model, path, **options):
    return load_checkpoint(model, path, device=torch.get_default_device(), **options)


def plain_state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_state(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, check_device=False)


def write_indexed(state, folder):
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(state)}
    for file in {*files.values()}:
        save_file({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def on_first_rank(function, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        function(*args)
    dist.barrier()


@contextmanager
def bytes_read():
    """The size of each tensor or slice that is taken from a file."""
    sizes = []

    def counted(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    class Slice:
        def __init__(self, stored):
            self.stored, self.get_shape, self.get_dtype = stored, stored.get_shape, stored.get_dtype

        def __getitem__(self, index):
            return counted(self.stored[index])

    @contextmanager
    def spy(*args, **kwargs):
        with safe_open(*args, **kwargs) as file:
            yield mock.Mock(
                keys=file.keys,
                get_tensor=lambda name: counted(file.get_tensor(name)),
                get_slice=lambda name: Slice(file.get_slice(name)),
            )

    with mock.patch.object(reading, "safe_open", spy):
        yield sizes
