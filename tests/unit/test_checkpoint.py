"""Saving and loading safetensors in one process."""

import copy
import json
import os
import sys
from unittest import mock

import pytest
import torch
from helpers import assert_same
from safetensors.torch import load_file, save_file
from support.checkpoint import IDS, Model, assert_state, empty_model, load, plain_state, write_indexed
from torch import nn

from surgery import Recipe, save_checkpoint
from surgery._files import replacing
from surgery.checkpoint import loading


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
