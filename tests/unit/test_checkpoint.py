"""Saving and loading safetensors in one process."""

import copy
import itertools
import json
import os
import random
import shutil
import sys
from unittest import mock

import pytest
import torch
from helpers import assert_same
from safetensors.torch import load_file, save_file
from support.checkpoint import (
    IDS,
    Model,
    assert_state,
    bytes_read,
    empty_model,
    load,
    plain_state,
    write_indexed,
)
from torch import nn

from surgery import Recipe, save_checkpoint
from surgery._files import replacing
from surgery.checkpoint import loading
from surgery.checkpoint.reading import list_tensors
from surgery.checkpoint.sources import converted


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


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors.index.json",
        "model.safetensors.index.fp16.json",
        "model.safetensors.fp16.index.json",
        "model.fp16.index.json",
        "MODEL.SAFETENSORS.INDEX.JSON",
    ],
)
def test_folders_as_people_save_them(name, tmp_path):
    reference = Model()
    write_indexed(plain_state(reference), tmp_path)
    index = (tmp_path / "model.safetensors.index.json").rename(tmp_path / name)
    for other in [*(f"._{file.name}" for file in tmp_path.iterdir()), "pytorch_model.bin.index.json"]:
        (tmp_path / other).write_bytes(b"\0\5\26\7Mac OS X")
    (tmp_path / "model_index.json").write_text("{}")
    for path in tmp_path, index:
        assert_state(load(Model(), path).state_dict(), reference.state_dict())


def test_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    reference, recipe = Model(), Recipe(["ulysses"])
    save_checkpoint(reference, "~/out/MODEL.SAFETENSORS")
    recipe.save("~/recipe.json")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out", "recipe.json"]
    assert_state(load(Model(), "~/out").state_dict(), reference.state_dict())
    assert Recipe.load("~/recipe.json") == recipe


def test_saving_keeps_the_mode_and_clears_only_dead_drafts(tmp_path):
    path = tmp_path / "model[1].safetensors"
    dead, foreign = (tmp_path / f".{name}.{'0' * 32}.partial" for name in (path.name, "other.safetensors"))
    for file in path, dead, foreign:
        file.write_text("old")
    path.chmod(0o600)
    with replacing(path) as slow:
        slow.write(b"slow")
        slow.flush()
        save_checkpoint(Model(), path)
    assert path.read_text() == "slow" and path.stat().st_mode & 0o777 == 0o600
    assert {*tmp_path.iterdir()} == {path, foreign}


def test_saving_needs_no_lock_and_renames_no_open_file_on_windows(tmp_path, monkeypatch):
    path, replace = tmp_path / "recipe.json", os.replace

    def replace_if_closed(draft, target):
        if not file.closed:
            raise PermissionError(f"{draft} is in use")
        replace(draft, target)

    path.write_text("old")
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setitem(sys.modules, "fcntl", None)
        windows.setattr(os, "replace", replace_if_closed)
        with replacing(path) as file:
            file.write(b"new")
    assert path.read_text() == "new" and [*tmp_path.iterdir()] == [path]


def test_quantised_weights_are_not_cast(tmp_path):
    model, path = nn.Linear(2, 2), tmp_path / "model.safetensors"
    before = plain_state(model)
    save_file(before | {"weight": torch.ones(2, 2, dtype=torch.int8)}, path)
    with pytest.raises(ValueError, match=r"weight is I8 in the file and torch\.float32 in the model"):
        load(model, path)
    assert_state(model.state_dict(), before)
    save_file(before, path)
    model.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    with pytest.raises(ValueError, match=r"weight is F32 in the file and torch\.int8 in the model"):
        load(model, path)


def listing(folder):
    return sorted(file.name for file in folder.iterdir())


def test_shards_take_the_place_of_whatever_was_saved_before(tmp_path):
    (tmp_path / "model.fp16.safetensors.txt").write_text("not ours")
    for size, count in [
        ("16KB", 3),
        ("16KiB", 3),
        (9000, 5),
        ("1 gb", 0),
        (9e3, 5),
        (".5  GB", 0),
        ("0.016MB", 3),
    ]:
        save_checkpoint(reference := Model(), tmp_path, max_shard_size=size)
        shards = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        entry = "model.safetensors.index.json" if count else "model.safetensors"
        assert listing(tmp_path) == [*shards, "model.fp16.safetensors.txt", entry]
        assert_state(load(empty_model(), tmp_path).state_dict(), reference.state_dict())
    assert all(sum(x.nbytes for x in load_file(tmp_path / name).values()) <= 16000 for name in shards)
    for size in 0, -1, True, 1.5, "5", "GB", "5Gbit", "0MB":
        with pytest.raises(ValueError, match="max_shard_size must be"):
            save_checkpoint(reference, tmp_path, max_shard_size=size)
    with pytest.raises(IsADirectoryError, match="give max_shard_size"):
        save_checkpoint(reference, f"{tmp_path}/new/")
    with pytest.raises(NotADirectoryError, match="is a file"):
        save_checkpoint(reference, tmp_path / entry, max_shard_size=1)


@pytest.mark.parametrize("before", [16000, 9000, "1GB"])
def test_a_folder_holds_one_whole_checkpoint_at_every_moment_of_a_save(before, tmp_path):
    """A copy of the folder, taken before each change to it, is what a kill would leave."""
    old, new, folder, copies = Model(), Model(), tmp_path / "out", []
    save_checkpoint(old, folder, max_shard_size=before)

    def copying(function):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return function(*args, **kwargs)

        return call

    with mock.patch.multiple(
        os, **{name: copying(getattr(os, name)) for name in ("replace", "link", "unlink")}
    ):
        save_checkpoint(new, folder, max_shard_size=16000)
    are_new = []
    for left in *copies, folder:
        single = left / "model.safetensors"
        both = single.exists() and (left / "model.safetensors.index.json").exists()
        loaded = load(empty_model(), single if both else left)
        are_new.append(loaded.head.weight.equal(new.head.weight))
        assert_state(loaded.state_dict(), (new if are_new[-1] else old).state_dict())
        save_checkpoint(new, left, max_shard_size=16000)
        assert listing(left) == listing(folder)
    assert are_new == sorted(are_new) and {*are_new} == {False, True}


def test_a_failure_among_the_shards_changes_nothing_and_hard_links_are_optional(tmp_path):
    old, new, fsync, calls = Model(), Model(), os.fsync, itertools.count()
    save_checkpoint(old, tmp_path, max_shard_size=16000)
    (tmp_path / "model.safetensors.index.json").chmod(0o600)
    before = listing(tmp_path)

    def filling_up(file):
        if next(calls) == 2:
            raise OSError("No space left on device")
        fsync(file)

    with mock.patch.object(os, "fsync", filling_up), pytest.raises(OSError, match="No space"):
        save_checkpoint(new, tmp_path, max_shard_size=16000)
    assert listing(tmp_path) == before
    assert_state(load(empty_model(), tmp_path).state_dict(), old.state_dict())
    with mock.patch.object(os, "link", side_effect=PermissionError):
        save_checkpoint(new, tmp_path, max_shard_size=16000)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * len(before)
    assert_state(load(empty_model(), tmp_path).state_dict(), new.state_dict())


def test_key_mapping(tmp_path):
    reference, path = Model(), tmp_path / "model.safetensors"
    save_file({f"net.{k}".replace("blocks.", "layer"): x for k, x in plain_state(reference).items()}, path)
    model = load(empty_model(), path, key_mapping={r"^net\.": "", r"^layer(\d+)": r"blocks.\1"})
    assert_state(model.state_dict(), reference.state_dict())
    for mapping, message in [
        ({r"layer\d": "layer"}, r"net\.layer0.* and net\.layer1.* would both be net\.layer\."),
        ({"(": ""}, "key_mapping can't replace"),
        ({"net": None}, "key_mapping can't replace"),
        (["net"], "must be a dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            load(model, path, key_mapping=mapping)


def test_a_part_of_a_converted_tensor_is_read_from_parts_of_the_files(trial, tmp_path):
    choices, path = random.Random(trial), tmp_path / "model.safetensors"
    values = {key: torch.randn(4, 6) for key in "abc"}
    save_file(values, path)
    moves = [
        lambda x, y, dim: torch.stack([x, y, x], dim),
        lambda x, y, dim: torch.cat([y, x], dim),
        lambda x, y, dim: x.chunk(2, dim)[-1].contiguous(),
        lambda x, y, dim: x.transpose(0, dim),
        lambda x, y, dim: x.unsqueeze(dim).clone(),
        lambda x, y, dim: torch.stack([x, y], dim).unbind(dim)[1],
    ]
    others = [
        lambda x, y, dim: torch.stack([x, y], -1).flatten(-2),
        lambda x, y, dim: x.clone().mul_(2),
        lambda x, y, dim: x[::2],
        lambda x, y, dim: x[None].expand(2, *x.shape),
        lambda x, y, dim: x.flip(dim) + y,
    ]
    for attempt in range(80):
        steps = [(choices.choice(moves + others * (attempt % 2)), choices.randrange(-2, 2)) for _ in range(3)]

        def convert(tensors, steps=steps):
            a, b, c = tensors.values()
            for move, dim in steps:
                a, b, c = move(a, b, dim), move(b, c, dim), move(c, a, dim)
            return {"out": a}

        expected, source = convert(values)["out"], converted(convert, list_tensors(path))["out"]
        box = tuple(slice(*sorted(choices.sample(range(size + 1), 2))) for size in expected.shape)
        with bytes_read() as sizes:
            source.fill([(part := torch.empty_like(expected[box]), box)])
        assert part.equal(expected[box]) and source.shape == expected.shape
        assert attempt % 2 or sum(sizes) == part.nbytes


def test_shards_without_their_index_and_an_index_that_save_pretrained_leaves(tmp_path):
    save_checkpoint(Model(), tmp_path, max_shard_size=16000)
    index = (tmp_path / "model.safetensors.index.json").rename(tmp_path / "aside")
    with pytest.raises(FileNotFoundError, match="but not their index"):
        load(empty_model(), tmp_path)
    index.rename(tmp_path / "model.safetensors.index.json")
    save_checkpoint(new := Model(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="several checkpoints"):
        load(empty_model(), tmp_path)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert_state(load(empty_model(), tmp_path).state_dict(), new.state_dict())
