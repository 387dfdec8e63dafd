"""Pickles and copies of rewritten models on one rank."""

import copy
import io
import pickle
import pickletools
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from support.pickles import CASES, Autoencoder, Counting, Own, vae
from torch import nn
from torch.testing import assert_close

from surgery import Pass, PatchConv3d, apply_passes, report, undo
from surgery.rewrite.edits import wrapper_of

every_case = pytest.mark.parametrize("case", CASES)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def names_in(value):
    """The classes and functions of this package that its pickle refers to."""
    names = (name for op, name, _ in pickletools.genops(pickle.dumps(value, 2)) if op.name == "GLOBAL")
    return {name for name in names if name.startswith("surgery.")}


def passes_on(model):
    return [(entry.target, entry.name, len(entry.matched) > 0) for entry in report(model).passes]


@every_case
@torch.no_grad()
def test_released_pickles_run_and_can_be_undone(case):
    with zipfile.ZipFile(Path(__file__).parents[1] / "data/pickles-ff781c4.zip") as archive:
        model, x, expected, undone = torch.load(io.BytesIO(archive.read(case)), weights_only=False)
    fresh, _ = CASES[case]()
    assert repr(model) == repr(fresh) and passes_on(model) == passes_on(fresh)
    assert names_in(model) == names_in(fresh)
    for each in model, reloaded(model):
        assert_close(each(x), expected)
        assert_close(undo(each)(x), undone)


@every_case
@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy, lambda m: reloaded(copy.deepcopy(m))])
@torch.no_grad()
def test_a_duplicate_is_rewritten_alike_and_is_undone_by_itself(case, duplicate):
    model, x = CASES[case]()
    expected, text = model(x), repr(model)
    other = duplicate(model)
    assert repr(other) == text and passes_on(other) == passes_on(model)
    assert_close(other(x), expected)
    undo(other)
    assert repr(model) == text
    assert_close(model(x), expected)
    assert_close(other(x), undo(model)(x))
    assert repr(other) == repr(model)


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith(("own_", "reshard"))])
def test_a_pickle_holds_nothing_of_the_engine(case):
    """``Configure`` is the record of the model's own settings that a pass changed."""
    model, x = CASES[case]()
    with torch.no_grad():
        model(x)
    names = names_in(copy.deepcopy(model)) | names_in(model)
    names -= {"surgery.rewrite.edits Configure", "surgery._tree Attribute"}
    assert all(name.startswith("surgery._pickles.loading ") or name.endswith("Pass") for name in names), names


def test_a_patched_convolution_is_stored_as_the_original_and_copied_as_it_is():
    model, _ = CASES["images"]()
    assert b"Patch" not in pickle.dumps(model).replace(b"PatchConv3dPass", b"")
    shallow = copy.copy(model[0])
    assert type(shallow) is type(model[0]) and shallow.sharding is model[0].sharding


def test_references_into_the_model_stay_shared():
    model, x = vae("patch_conv3d", Own(), "chunk")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer, child, method, model = reloaded((optimizer, model.decoder[0], model.decode, model))
    assert child is model.decoder[0] and isinstance(child, PatchConv3d)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert_close(method(x), model.decode(x))
    (before := model(x)).sum().backward()
    optimizer.step()
    assert not torch.allclose(model(x), before)


def test_a_users_pass_keeps_its_state_and_its_place_among_the_wrappers():
    model, x = vae("vae_fast", Own())
    model.decoder[1].shift, model.gain = 3.0, 5.0
    model.decoder[2].eval()
    expected, loaded = model(x), reloaded(model)
    assert isinstance(loaded.forward.wrapper, Counting) and wrapper_of(loaded.forward, Counting).calls == 1
    assert type(loaded.decoder[2]) is nn.Conv3d and not loaded.decoder[2].training
    assert_close(loaded(x), expected)


def test_settings_that_were_changed_after_a_pass_stay_changed():
    model, x = vae("vae_tile")
    assert model.use_tiling and not undo(reloaded(model)).use_tiling
    model.use_tiling = False
    with torch.no_grad():
        assert_close(reloaded(model)(x), model(x))


def negated(method, x):
    return -method(x)


def test_another_librarys_wrapper_around_a_pass():
    model, x = vae("vae_fast")
    model.forward = partial(negated, model.forward)
    assert_close((loaded := reloaded(model))(x), expected := model(x))
    assert_close(undo(loaded)(x), expected)


def test_a_model_that_has_outgrown_its_pass_loads_with_a_warning():
    model, x = vae(("patch_conv3d", {"include": "decoder.2"}))
    del model.decoder[2]
    with pytest.warns(UserWarning, match="patch_conv3d no longer applies"):
        loaded = reloaded(model)
    assert_close(loaded.decoder(x), model.decoder(x))


def test_passes_applied_after_loading_are_undone_first():
    class Rename(Pass):
        def plan(self, plan):
            plan.retype("decoder.0", type("Renamed", (PatchConv3d,), {}))

    with zipfile.ZipFile(Path(__file__).parents[1] / "data/pickles-ff781c4.zip") as archive:
        model = torch.load(io.BytesIO(archive.read("own_between")), weights_only=False)[0]
    apply_passes(model, [Rename()])
    assert report(model).passes[-1].name == "Rename"
    assert repr(undo(model)) == repr(Autoencoder())
