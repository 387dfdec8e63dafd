"""Graphs that draw themselves."""

import copy
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from surgery import fx
from surgery.display.graph import draw
from surgery.display.html import TONES

SVG = "{http://www.w3.org/2000/svg}"
ALL_REDUCE = torch.ops._c10d_functional.all_reduce.default


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(3, 3), nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x + torch.einsum("<b>&", self.linear(x) * self.gain)


def boxes(markup):
    """Each box's title, the text beside it, and whether it is marked. Parsing checks the escaping."""
    return [
        (
            *(text.text for text in box.iter(f"{SVG}text")),
            box.find(f"{SVG}rect").get("fill") == TONES["warning"],
        )
        for box in ElementTree.fromstring(markup).iter(f"{SVG}g")
    ]


def chain(blocks, length, with_modules=True):
    """Each block ends with a collective."""
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    for block in range(blocks):
        for step in range(length):
            is_last = step == length - 1
            x = graph.call_function(*((ALL_REDUCE, (x, "sum", "0")) if is_last else (torch.relu, (x,))))
            if with_modules:
                x.meta["nn_module_stack"] = {"root": ("", "Net"), block: (f"blocks.{block}", "nets.Block")}
    graph.output(x)
    return graph


def test_a_trace_draws_itself_also_when_copied_or_edited():
    traced = fx.trace(Residual(), torch.randn(3))
    shown = boxes(traced._repr_html_())
    assert [title for title, *_ in shown][-5:] == ["module.linear (Linear)", "mul", "einsum", "add", "output"]
    assert "module.gain" in shown[-4][1] and "<b>&" in shown[-3][1] and not any(box[2] for box in shown)
    for twin in copy.deepcopy(traced), copy.copy(traced):
        assert boxes(twin._repr_html_()) == shown
    next(node for node in traced.graph.nodes if node.name == "add").target = torch.sub
    traced.recompile()
    assert boxes(traced._repr_html_())[-2][0] == "sub"


def test_collectives_are_marked_unless_the_caller_chooses():
    assert [title for title, _, marked in boxes(draw(chain(2, 3))) if marked] == ["all_reduce"] * 2
    chosen = draw(chain(2, 3), lambda node: node.target is torch.relu)
    assert [title for title, _, marked in boxes(chosen) if marked] == ["relu"] * 4
    assert not boxes(draw(torch.fx.Graph()))


@pytest.mark.parametrize(
    ("blocks", "length", "with_modules", "rows", "note"),
    [
        (50, 100, True, 102, "blocks.49: 99 nodes"),
        (100, 50, True, 102, "blocks.99: 50 nodes, 1 marked"),
        (50, 100, False, 150, "the last 4852 are not shown"),
    ],
)
def test_a_large_graph_is_folded_or_cut_short(blocks, length, with_modules, rows, note):
    markup = draw(chain(blocks, length, with_modules))
    assert len(boxes(markup)) == rows and note in markup and len(markup) < 100_000
