"""Saving and loading safetensors."""

import copy
import json
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same, rank
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from surgery import apply_passes, empty_weights, load_checkpoint, save_checkpoint, undo
from surgery.checkpoint import loading, reading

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
    if rank() == 0:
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
            self.stored, self.get_shape = stored, stored.get_shape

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


class PeakBytes(TorchDispatchMode):
    """The most memory that tensors made inside take at any time. A mapped file does not count."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        if type(out) is torch.Tensor and not out.is_meta and out.untyped_storage().resizable():
            self.live[out.untyped_storage()] = out.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return out


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["tensor_parallel", "pipeline_parallel", "shard_weights"])
def test_a_rank_reads_and_holds_only_its_share(name, tmp_path):
    reference = Model(width=128)
    total = sum(weight.nbytes for weight in reference.blocks.parameters())
    on_first_rank(write_indexed, plain_state(reference), tmp_path)
    with bytes_read() as sizes, PeakBytes() as memory:
        model = load(apply_passes(empty_model(width=128), [name]), tmp_path)
    assert 0.2 * total < sum(sizes) <= 0.35 * total
    assert 0.2 * total < memory.peak <= 0.35 * total
    assert model.head.weight is model.embedding.weight
    with torch.no_grad():
        assert_same(model(IDS), reference(IDS))
    parts = (
        weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.blocks.parameters()
    )
    assert sum(part.untyped_storage().nbytes() for part in parts) <= 0.35 * total

    save_checkpoint(model, tmp_path / "out/model.safetensors")
    assert_state(load_file(tmp_path / "out/model.safetensors"), reference.state_dict())


@pytest.mark.ranks(3, 4)
def test_a_checkpoint_moves_between_meshes(tmp_path):
    reference, path = Model(), tmp_path / "model.safetensors"
    save_checkpoint(apply_passes(copy.deepcopy(reference), ["data_parallel", "shard_weights"]), path)
    Model().load_state_dict(load_file(path))
    for model in empty_model(), Model():
        identities = list(map(id, model.parameters()))
        load(apply_passes(model, ["tensor_parallel", "pipeline_parallel"]), path)
        assert identities == list(map(id, model.parameters()))
        with torch.no_grad():
            assert_same(model(IDS), reference(IDS))
        assert_state(undo(model).state_dict(), reference.state_dict())


@pytest.mark.ranks(2)
def test_every_rank_hears_of_a_bad_checkpoint_and_keeps_its_model(tmp_path):
    good, path = plain_state(Model()), tmp_path / f"rank{rank()}.safetensors"
    differing = {**good, "head.weight": good["head.weight"] + 1}
    for state, cut, message in [
        (good, 1, r"rank1\.safetensors is truncated"),
        ({k: v for k, v in good.items() if k != "blocks.3.up.bias"}, 0, r"missing keys: blocks\.3\.up\.bias"),
        ({**good, "steps": torch.ones(2)}, 0, r"steps is \(2,\) in the file and \(\) in the model"),
        ({**good, "other": torch.ones(2)}, 0, "keys that the model lacks .*: other"),
        (differing, 0, r"embedding\.weight and head\.weight are tied in the model, but differ"),
    ]:
        save_file(state if rank() else good, path)  # as on two machines, one with a bad copy
        path.write_bytes(path.read_bytes()[: -cut * rank() or None])
        filled, empty = Model(), empty_model()
        before = plain_state(filled)
        for model in filled, empty:
            with pytest.raises(ValueError, match=message):
                load(apply_passes(model, ["shard_weights"]), path)
        assert all(weight.is_meta for weight in empty.parameters())
        assert_state(undo(filled).state_dict(), before)


@pytest.mark.ranks(2)
def test_a_failed_save_leaves_the_old_file(tmp_path):
    model, path = apply_passes(Model(), ["shard_weights"]), tmp_path / "model.safetensors"
    on_first_rank(path.write_text, "old")
    full = mock.patch.object(torch, "frombuffer", side_effect=OSError("No space left on device"))
    with full, pytest.raises(OSError, match="No space left"):
        save_checkpoint(model, path)
    with pytest.raises(OSError, match="is a folder"):
        save_checkpoint(model, tmp_path)
    with pytest.raises(ValueError, match=r"model on ranks \[1\] differ"):
        save_checkpoint(Model(depth=1 + rank()), path)
    with pytest.raises(ValueError, match="are on meta"):
        save_checkpoint(empty_model(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_dtypes_and_strides(tmp_path):
    model, path = nn.Module(), tmp_path / "model.safetensors"
    for index, dtype in enumerate([torch.bool, torch.bfloat16, torch.int16, torch.float64, torch.uint8]):
        model.register_buffer(f"b{index}", torch.arange(15).view(3, 5).to(dtype).T)
    model.register_buffer("none", torch.ones(0, 2))
    save_checkpoint(model, path)
    assert_state(load_file(path), model.state_dict())
    assert_state(load(copy.deepcopy(model).to("meta"), path).state_dict(), model.state_dict())


def test_one_name_of_a_tied_weight_is_enough_and_the_model_keeps_its_dtype(tmp_path):
    reference = Model()
    state = {**plain_state(reference), "other": torch.ones(1)}
    del state["embedding.weight"]
    save_file(state, tmp_path / "model.safetensors")
    model = empty_model().bfloat16()
    model.blocks.requires_grad_(False)
    with torch.inference_mode():
        load(model, str(tmp_path), allow_extra=True)
    assert_state(model.state_dict(), reference.bfloat16().state_dict())
    model(IDS).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["embedding.weight"]


def test_tensors_that_would_stay_on_meta(tmp_path):
    reference = Model()
    save_checkpoint(reference, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = Model()
    with pytest.raises(ValueError, match=r"would stay on meta: table\. .*empty_weights"):
        load(model, tmp_path)
    model.table = reference.table
    assert_same(load(model, tmp_path)(IDS), reference(IDS))


def test_running_out_of_memory_midway_changes_nothing(tmp_path):
    save_checkpoint(Model(), tmp_path / "model.safetensors")
    model, read = empty_model(), loading._read

    def failing(weight, *args):
        if weight is model.blocks[2].up.weight:
            raise torch.OutOfMemoryError
        return read(weight, *args)

    steps = model.steps.clone()
    with mock.patch.object(loading, "_read", failing), pytest.raises(torch.OutOfMemoryError):
        load(model, tmp_path)
    assert all(weight.is_meta for weight in model.parameters()) and model.steps == steps


def test_bad_paths_and_indexes(tmp_path):
    model, index = Model(), tmp_path / "model.safetensors.index.json"
    torch.save(model.state_dict(), tmp_path / "model.bin")
    with pytest.raises(FileNotFoundError, match=r"has no \*\.safetensors file"):
        load(model, tmp_path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        load(model, tmp_path / "model.bin")

    write_indexed(plain_state(model), tmp_path)
    files = json.loads(index.read_text())["weight_map"]
    for text, message in [
        ("{", "can't read the index"),
        ("[]", 'no "weight_map"'),
        (json.dumps({"weight_map": files | {"steps": "../x"}}), "not a file in its folder"),
        (json.dumps({"weight_map": files | {"steps": "part-1.safetensors"}}), "says that steps is in part-1"),
        (json.dumps({"weight_map": files | {"steps": "gone.safetensors"}}), r"there is no file .*gone"),
    ]:
        index.write_text(text)
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            load(model, index)
    save_checkpoint(model, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match=r"several checkpoints\. Name one: .*index\.json, other"):
        load(model, tmp_path)
