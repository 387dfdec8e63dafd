"""A recipe on ranks."""

import json

import pytest
import torch
from helpers import Net, assert_same

from surgery import Recipe, Topology, report
from surgery.passes import PatchConv3dPass


@pytest.mark.ranks(2)
def test_a_recipe_rewrites_a_model():
    text = Recipe([PatchConv3dPass(dim="height")], Topology(width=-1), strict=True).to_json()
    passes = [["patch_conv3d", {"dim": "height"}]]
    assert json.loads(text) == {"version": 1, "passes": passes, "topology": {"width": -1}, "strict": True}
    model, x = Net(torch.relu), torch.randn(1, 4, 2, 5, 3)
    expected = model(x)
    assert_same(Recipe.from_json(text).apply(model)(x), expected)
    assert "sharded 2-way along dim 'height'" in str(report(model))
