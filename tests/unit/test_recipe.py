"""Passes, options and meshes as JSON."""

import json
from dataclasses import dataclass
from typing import Any

import pytest
from torch import nn

from surgery import Pass, Recipe, register_pass
from surgery.passes import PatchConv3dPass
from surgery.recipe import MAX_BYTES, MAX_DEPTH


@register_pass("test_labelled")
@dataclass(frozen=True)
class Labelled(Pass):
    label: Any = None

    def plan(self, plan):
        plan.label("", str(self.label))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    "arguments",
    [
        ("vae_fast",),
        ([PatchConv3dPass(dim="height", exclude=("a.*", "é")), "vae_tile"], {"width": 2, "tile": -1}, True),
        ({"vae": [("vae_tile", {"tile_size": 8})], "transformer": "ring"}, {"tile": 8}),
        ([Labelled({"a": [0.1, False, None], "b": nested(MAX_DEPTH - 1)})],),
    ],
)
def test_round_trip(arguments, tmp_path):
    recipe = Recipe(*arguments)
    recipe.save(tmp_path / "new folder/recipe.json")
    loaded = Recipe.load(tmp_path / "new folder/recipe.json")
    assert loaded == recipe == Recipe.from_json(recipe.to_json())
    assert list(loaded.mesh or ()) == list(recipe.mesh or ())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor(encoding, tmp_path):
    (tmp_path / "r.json").write_bytes('{"version": 1,\r\n"passes": ["ring"]}\r\n'.encode(encoding))
    assert Recipe.load(tmp_path / "r.json") == Recipe(["ring"])


@pytest.mark.parametrize("value", [nn.Conv3d, len, float("nan"), {1: 2}, {"a": {3}}], ids=repr)
def test_options_that_json_cannot_hold(value):
    with pytest.raises(TypeError, match=r"option 'label' of test_labelled has .* which JSON can't hold"):
        Recipe([Labelled(value)])


def test_a_pass_without_a_name():
    with pytest.raises(ValueError, match="Anonymous has none"):
        Recipe([type("Anonymous", (Labelled,), {})()])


BAD_FILES = {
    "not valid JSON": '{"version": 1, "passes": ["ring",]}',
    "expected an object": '["ring"]',
    "format version is 2": '{"version": 2, "steps": []}',
    "format version is True": '{"version": true, "passes": ["ring"]}',
    'no "passes"': '{"version": 1}',
    "Did you mean 'mesh'": '{"version": 1, "passes": ["ring"], "mseh": {}}',
    "Did you mean 'ring'": '{"version": 1, "passes": ["rnig"]}',
    "'passes' is given twice": '{"version": 1, "passes": ["ring"], "passes": ["ulysses"]}',
    "option 'dim' of ring must be": '{"version": 1, "passes": [["ring", {"dim": "1"}]]}',
    "ring conflicts with vae_tile": '{"version": 1, "passes": ["ring", "vae_tile"]}',
    "positive whole number": '{"version": 1, "passes": ["ring"], "mesh": {"ring": 2.0}}',
    "dict of sizes or a Topology": '{"version": 1, "passes": ["ring"], "mesh": [2]}',
    "has 2 ranks, but the job has 1": '{"version": 1, "passes": ["ring"], "topology": {"ring": 2}}',
    "keep one": '{"version": 1, "passes": ["ring"], "mesh": {}, "topology": {}}',
    "true or false": '{"version": 1, "passes": ["ring"], "strict": "no"}',
    "nested more than 16": json.dumps({"version": 1, "passes": [["test_labelled", {"label": nested(17)}]]}),
    "nested too deeply": "[" * 200_000,
    "larger than": " " * (MAX_BYTES + 1),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(message, tmp_path):
    (tmp_path / "r.json").write_text(BAD_FILES[message])
    with pytest.raises(ValueError, match=rf"r\.json: .*{message}"):
        Recipe.load(tmp_path / "r.json")
