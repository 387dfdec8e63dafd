"""Reports and verdicts as text and HTML, and the pictures."""

from dataclasses import dataclass
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy
import pytest
import torch
from support.rendering import MARKUP, drawn, labels
from torch import nn

import surgery
from surgery import plot


@dataclass(frozen=True)
class Swap(surgery.Pass):
    def plan(self, plan):
        for path in plan.find(nn.ReLU):
            plan.replace(path, nn.Sequential(nn.Tanh()))
        plan.skip("last", f"because of {MARKUP}")
        plan.note(MARKUP)


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


class Sort(nn.Module):
    def forward(self, x):
        return x.sort(-1).values


@pytest.mark.ranks(2)
def test_the_tree_before_and_after():
    model = nn.Sequential(*(nn.Conv2d(1, 1, 1) for _ in range(3)), nn.ReLU())
    model.last = Sort()
    pipe = surgery.apply_passes(SimpleNamespace(net=model), {"net": ["patch_conv3d", Swap()]})
    model(torch.randn(1, 1, 2, 4))
    assert surgery.report(pipe).tree().splitlines() == [
        "net: Sequential  [patch_conv3d: returns plain tensors to outside callers (forward)]",
        "  0-2: Conv2d -> PatchConv2d  [patch_conv3d]",
        "  3: ReLU -> Sequential  [Swap]",
        "    0: (new) -> Tanh",
        "  last: Sort  [patch_conv3d: gathered 1x for aten.sort.default]  "
        + f"[Swap: skipped, because of {MARKUP}]",
    ]


def test_a_users_text_stays_text_in_html():
    model = nn.Sequential()
    model.add_module(MARKUP, nn.ReLU())
    verdict = surgery.verify(model, [Swap()], torch.randn(4), world_size=1)
    page = Page(verdict._repr_html_())
    assert "img" not in page.tags and f"First module that differs: {MARKUP}" in page.text
    page = Page(verdict.report._repr_html_())
    assert "img" not in page.tags and "details" in page.tags
    assert page.text.count(MARKUP) == 3 and "ReLU -> Sequential" in page.text


class Tiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Conv2d(1, 1, 1)

    def decode(self, z):
        return torch.cat([self.decoder(tile) for tile in z.split(8, -1)], -1)


def test_shards_and_halos():
    model = nn.Sequential()
    model.add_module(MARKUP, nn.Conv2d(1, 1, 5, padding=2))
    model.extend([nn.Upsample(scale_factor=2), nn.Conv2d(1, 1, 3, padding=1)])
    figure = drawn(plot.shards(model, ["patch_conv3d"], torch.randn(1, 1, 4, 10), world_size=3))
    assert labels(figure.axes[0]) == ["rank 0: 4 + 2", "rank 1: 3 + 4", "rank 2: 3 + 2"]
    assert labels(figure.axes[-1]) == ["rank 0: 8", "rank 1: 6 + 3", "rank 2: 6 + 1"]
    with pytest.raises(ValueError, match="shard no activation"):
        plot.shards(model, ["patch_conv3d"], torch.randn(1, 1, 4, 10), world_size=1)


def test_the_tile_map_shows_the_ranks_that_really_compute():
    model, z = Tiled(), torch.randn(1, 1, 6, 28)

    def ranks_by_column():
        surgery.init(check_values=False)
        model.decoder.bias.data.fill_(torch.distributed.get_rank())
        return surgery.apply_passes(model, ["vae_tile"]).decode(0 * z)[0, 0, 0].int().tolist()

    owners = surgery.run(ranks_by_column, world_size=3)[0]
    (axes,) = drawn(plot.tiles(model, ["vae_tile"], z, world_size=3)).axes
    assert labels(axes) == [f"rank {owners[int(text.get_position()[0])]}" for text in axes.texts]
    assert [text.get_position()[0] for text in axes.texts] == [4, 12, 20, 26] and len(set(owners)) == 3
    with pytest.raises(ValueError, match="spread no tiles of 'decode'"):
        plot.tiles(model, ["patch_conv3d"], z, world_size=1)


@dataclass(frozen=True)
class Seam(surgery.Pass):
    def plan(self, plan):
        plan.wrap("", lambda method, x: method(x) + (torch.arange(x.size(-1)) == 3001))


def test_a_seam_of_one_column_survives_drawing():
    verdict = surgery.verify(nn.Identity(), [Seam()], torch.ones(2, 200, 4000), world_size=1)
    figure = drawn(plot.errors(verdict))
    x, y = figure.axes[0].transData.transform((3001, 100)).astype(int)
    row = numpy.asarray(figure.canvas.buffer_rgba())[-y, :, 0]
    assert row[x - 2 : x + 3].max() > 200 and row[x - 50 : x - 5].max() < 20
