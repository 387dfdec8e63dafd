"""Saving and loading safetensors."""

import copy
import weakref
from unittest import mock

import pytest
import torch
from helpers import assert_same, device_type, rank
from safetensors.torch import load_file, save_file
from support.checkpoint import (
    IDS,
    Model,
    assert_state,
    bytes_read,
    empty_model,
    load,
    on_first_rank,
    plain_state,
    write_indexed,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode

from surgery import apply_passes, save_checkpoint, undo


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
    with full, pytest.raises(OSError, match="No space left"):
        save_checkpoint(model, tmp_path, max_shard_size=9000)
    with pytest.raises(ValueError, match="max_shard_size must be"):
        save_checkpoint(model, tmp_path, max_shard_size=9000 * rank())
    with pytest.raises(OSError, match="is a folder"):
        save_checkpoint(model, tmp_path)
    with pytest.raises(ValueError, match=r"model on ranks \[1\] differ"):
        save_checkpoint(Model(depth=1 + rank()), path)
    with pytest.raises(ValueError, match="are on meta"):
        save_checkpoint(empty_model(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ulysses", "tensor_parallel", "pipeline_parallel"])
def test_copies_of_a_checkpoint_load_and_different_ones_do_not(name, tmp_path):
    state, path = plain_state(Model()), tmp_path / f"rank{rank()}.safetensors"
    save_file(state, path)
    model = load(apply_passes(Model(), [name]), path)
    changed = {key: tensor.clone() for key, tensor in state.items()}
    changed["blocks.2.up.weight"][7, 3] += rank()
    changed["steps"] += 1
    save_file(changed, path)
    with pytest.raises(ValueError, match="other values than the checkpoint on ranks"):
        load(model, path)
    assert_state(undo(model).state_dict(), state)


@pytest.mark.ranks(4)
def test_independent_groups_have_checkpoints_of_their_own(tmp_path):
    torch.manual_seed(group := rank() // 2)
    reference, path = Model(depth=1 + group), tmp_path / f"group{group}.safetensors"
    teams = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("data", "tensor"))["tensor"]
    save_checkpoint(apply_passes(copy.deepcopy(reference), ["tensor_parallel"], mesh=teams), path)
    assert_state(load_file(path), reference.state_dict())
    model = load(apply_passes(empty_model(depth=1 + group), ["tensor_parallel"], mesh=teams), path)
    assert_state(undo(model).state_dict(), reference.state_dict())
