"""An fx graph as SVG: a box for each node, from top to bottom in the order in which they run."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor, fx

from surgery.display import html
from surgery.display.text import counted

_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "surgery")
_MOST_ROWS = 150
_MOST_TITLE, _MOST_DETAIL, _MOST_TOOLTIP = 44, 80, 400
# In pixels: from row to row, a box's height, a character's width, and from lane to lane.
_PITCH, _BOX, _CHARACTER, _LANE = 36, 22, 7.3, 9


class _Row(NamedTuple):
    """One node, or the nodes of one call of a module."""

    nodes: Sequence[fx.Node]
    title: str
    detail: str
    fill: str


def is_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) in _COLLECTIVES


def draw(graph: fx.Graph, marked: Callable[[fx.Node], bool] = is_collective) -> str:
    """HTML that needs no script or style sheet, with the ``marked`` nodes in colour.

    Weights are named where they are used. A large graph is folded, from its innermost modules outwards,
    until it fits. The end of one that still does not fit is left out.
    """
    nodes = [node for node in graph.nodes if node.op != "get_attr"]
    chosen = set(filter(marked, nodes))
    runs = _fitting_runs(nodes, chosen)
    rows = [
        _single(run[0], chosen) if module is None else _folded(module, run, chosen) for module, run in runs
    ]
    notes = [counted(len(nodes), "node")]
    if chosen:
        notes.append(f"{len(chosen)} marked")
    if any(module is not None for module, _ in runs):
        notes.append("folded by module")
    if left_out := len(nodes) - sum(len(row.nodes) for row in rows):
        notes.append(f"the last {left_out} are not shown")
    return html.panel(html.muted(", ".join(notes)), html.tag("div", _svg(rows), style="overflow-x:auto"))


def _fitting_runs(nodes: list[fx.Node], chosen: set[fx.Node]) -> list[tuple[Any, list[fx.Node]]]:
    """The most detailed rows that fit. Marked nodes keep rows of their own if that is possible."""
    calls = {node: _module_calls(node) for node in nodes}

    def folded(depth: int, apart: set[fx.Node]) -> Iterator[tuple[Any, list[fx.Node]]]:
        def call_at_depth(node: fx.Node) -> Any:
            return None if node in apart or depth >= len(calls[node]) else calls[node][depth]

        for call, group in groupby(nodes, call_at_depth):
            run = list(group)
            yield from [(call, run)] if call and len(run) > 1 else ((None, [node]) for node in run)

    for apart in chosen, set():
        for depth in range(max(map(len, calls.values()), default=0), -1, -1):
            if len(runs := list(folded(depth, apart))) <= _MOST_ROWS:
                return runs
    return runs[:_MOST_ROWS]


def _module_calls(node: fx.Node) -> list[tuple[str, str, str]]:
    """A key, a path and a class for each call that a node is inside, from the outermost, without the root."""
    stack = node.meta.get("nn_module_stack") or {}
    return [
        (key, path, getattr(cls, "__name__", str(cls)).rpartition(".")[2])
        for key, (path, cls) in stack.items()
        if path
    ]


def _single(node: fx.Node, chosen: set[fx.Node]) -> _Row:
    arguments = [*map(_text, node.args), *(f"{name}={_text(x)}" for name, x in node.kwargs.items())]
    value = node.meta.get("val")
    kind = (
        f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" if isinstance(value, Tensor) else ""
    )
    if node.op in ("placeholder", "output"):
        title, detail = (node.name, kind) if node.op == "placeholder" else ("output", ", ".join(arguments))
        return _Row([node], title, detail, html.TONES["warning"] if node in chosen else "none")
    detail = f"{node.name}{f': {kind}' if kind else ''} \N{LEFTWARDS ARROW} {', '.join(arguments)}"
    fill = html.TONES["changed"] if node.op == "call_module" else html.NEUTRAL
    return _Row([node], _title(node), detail, html.TONES["warning"] if node in chosen else fill)


def _folded(call: tuple[str, str, str], nodes: list[fx.Node], chosen: set[fx.Node]) -> _Row:
    _, path, cls = call
    count = len(chosen.intersection(nodes))
    detail = f"{path}: {counted(len(nodes), 'node')}" + (f", {count} marked" if count else "")
    return _Row(nodes, cls, detail, html.TONES["warning" if count else "changed"])


def _title(node: fx.Node) -> str:
    if node.op == "call_module" and (root := node.graph.owning_module) is not None:
        return f"{node.target} ({type(root.get_submodule(str(node.target))).__name__})"
    return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")


def _text(argument: Any) -> str:
    if isinstance(argument, fx.Node):
        return str(argument.target) if argument.op == "get_attr" else argument.name
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(map(_text, argument))}]"
    return str(getattr(argument, "__name__", None) or repr(argument))


def _clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}\N{HORIZONTAL ELLIPSIS}"


def _readers(rows: list[_Row]) -> list[list[int]]:
    """For each row, the later ones that use its results."""
    row_of = {node: index for index, row in enumerate(rows) for node in row.nodes}
    return [
        sorted({row_of.get(user, index) for node in row.nodes for user in node.users} - {index})
        for index, row in enumerate(rows)
    ]


def _lanes(readers: list[list[int]]) -> dict[int, int]:
    """For each row that is used beyond the next one, the lane in the margin that its edges take."""
    spans = [(first, later[-1]) for first, later in enumerate(readers) if later and later[-1] > first + 1]
    lanes: dict[int, int] = {}
    for first, last in sorted(spans, key=lambda span: span[1] - span[0]):  # the short ones go inside
        taken = {lane for other, lane in lanes.items() if other < last and first < readers[other][-1]}
        lanes[first] = min(set(range(len(taken) + 1)) - taken)
    return lanes


def _svg(rows: list[_Row]) -> html.Html:
    readers = _readers(rows)
    lanes = _lanes(readers)
    left = _LANE * (max(lanes.values(), default=-2) + 2) + 2
    width = round(_CHARACTER * min(max((len(row.title) for row in rows), default=0), _MOST_TITLE)) + 16
    beside = round(_CHARACTER * min(max((len(row.detail) for row in rows), default=0), _MOST_DETAIL)) + 12

    edges = []
    for source, later in enumerate(readers):
        for reader in later:
            start, end = source * _PITCH + _BOX, reader * _PITCH
            if reader == source + 1:
                edges.append(f"M{left + width // 2} {start + 1}V{end}l-3-5m3 5l3-5")
            else:
                lane = left - _LANE * (lanes[source] + 1) - 5
                edges.append(f"M{left} {start - 5}H{lane}V{end + 7}H{left}l-5-3m5 3l-5 3")

    def box(index: int, row: _Row) -> html.Html:
        top, line = index * _PITCH + 1, index * _PITCH + 16
        return html.tag(
            "g",
            html.tag("title", _clipped(f"{row.title}\n{row.detail}", _MOST_TOOLTIP)),
            html.tag("rect", x=left, y=top, width=width, height=_BOX, rx=4, fill=row.fill, stroke="#888"),
            html.tag("text", _clipped(row.title, _MOST_TITLE), x=left + 8, y=line),
            html.tag("text", _clipped(row.detail, _MOST_DETAIL), x=left + width + 10, y=line, opacity=0.65),
        )

    return html.tag(
        "svg",
        html.tag("path", d="".join(edges), fill="none", stroke="#888"),
        *(box(index, row) for index, row in enumerate(rows)),
        xmlns="http://www.w3.org/2000/svg",
        width=left + width + beside,
        height=max(len(rows) - 1, 0) * _PITCH + _BOX + 2,
        fill="currentColor",
        style="font:12px monospace;max-width:none",
    )
