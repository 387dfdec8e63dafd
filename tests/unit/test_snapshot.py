"""Finding and taking back what a call changed in a model."""

import copy
from collections import OrderedDict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from surgery._snapshot import Snapshot, follow


class Slotted:
    __slots__ = ("value",)


def model():
    root = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
    root.cache, root.queue, root.names = ([torch.ones(1)], {"a": 1.5}), deque([1]), {"x"}
    root.config = SimpleNamespace(table=OrderedDict(a=1), slotted=Slotted(), owner=[root])
    return root


CHANGES = {
    "attribute": lambda m: setattr(m[0], "in_features", 3),
    "type": lambda m: setattr(m[0], "in_features", 2.0),
    "new attribute": lambda m: setattr(m[1][0], "extra", None),
    "deleted attribute": lambda m: delattr(m[0], "out_features"),
    "buffer": lambda m: m[0].register_buffer("extra", torch.ones(1)),
    "module": lambda m: m[1].append(nn.Identity()),
    "list": lambda m: m.cache[0].append(1),
    "shape": lambda m: m.cache[0].__setitem__(0, torch.ones(2)),
    "key": lambda m: m.cache[1].update(b=m.cache[1].pop("a")),
    "moved": lambda m: m.queue.append(m.cache[0].pop()),
    "ordered dict": lambda m: m.config.table.update(a=2),
    "slot": lambda m: setattr(m.config.slotted, "value", 1),
    "set": lambda m: m.names.add("y"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("has_base", [False, True])
def test_a_change_is_found_and_taken_back(change, has_base):
    root = model()
    base = Snapshot(root) if has_base else None
    root[0].training = False
    signature = (before := Snapshot((root,), base)).signature
    CHANGES[change](root)
    assert any(before.changes()) != (change == "set") == bool(before.opaque_change())
    assert Snapshot((root,), base).signature != signature
    before.restore()
    assert Snapshot((root,), base).signature == signature and not root[0].training


def test_values_hooks_and_equal_numbers_are_no_change():
    root = model()
    before = Snapshot(root)
    assert before.signature == Snapshot(copy.deepcopy(root)).signature == Snapshot(model()).signature
    root[0].register_forward_hook(print)
    root[0].register_full_backward_hook(print)
    root.cache[1]["a"] = float("1.5")
    root.cache[0][0].add_(1)
    assert not any(before.changes()) and Snapshot(root).signature == before.signature


def test_paths_lead_to_their_objects():
    root = model()
    base = Snapshot(root)
    root.cache[0].append([torch.ones(1)])
    for snapshot in Snapshot(root), Snapshot((root[0], [torch.ones(1)]), base):
        assert all(id(follow(snapshot.root, path)) == key for key, path in snapshot.paths.items())
        assert [node for node, _, _ in snapshot.holders(root.cache[0][1][0])] == [root.cache[0][1]]
