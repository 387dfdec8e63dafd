"""A report as the module tree before and after the passes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from surgery.display import html
from surgery.display.text import counted
from surgery.rewrite.paths import join
from surgery.rewrite.report import PassReport

_MOST_EXPANDED = 8
_INSIDE: dict[html.Tone, str] = {"changed": "matched", "warning": "skipped", "bad": "gathered"}


@dataclass
class _Node:
    """A module. ``before`` is None if the passes added it, and ``after`` if they removed it."""

    before: str | None = None
    after: str | None = None
    marks: list[tuple[html.Tone, str]] = field(default_factory=list)
    children: dict[str, "_Node"] = field(default_factory=dict)

    def at(self, path: str) -> "_Node":
        name, _, rest = path.partition(".")
        return self.children.setdefault(name, _Node()).at(rest) if path else self

    def walk(self) -> Iterator["_Node"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    @property
    def classes(self) -> str:
        if self.before == self.after:
            return self.before or ""
        return f"{self.before or '(new)'} -> {self.after or '(removed)'}"

    def rows(self) -> Iterator[tuple[str, "_Node"]]:
        """The children by name. A run of numbered ones that are alike is one row."""
        runs: list[list[str]] = []
        for name, child in self.children.items():
            if runs and (runs[-1][-1] + name).isdecimal() and self.children[runs[-1][-1]] == child:
                runs[-1].append(name)
            else:
                runs.append([name])
        return ((f"{run[0]}-{run[-1]}" if run[1:] else run[0], self.children[run[0]]) for run in runs)


def as_text(passes: Sequence[PassReport]) -> str:
    def lines(name: str, node: _Node, indent: str) -> Iterator[str]:
        marks = "".join(f"  [{text}]" for _, text in node.marks)
        yield indent + ": ".join(filter(None, [name, node.classes])) + marks
        for row in node.rows():
            yield from lines(*row, indent + "  ")

    root = _tree(passes)
    rows = [("", root)] if root.classes else root.rows()  # a pipeline is no module
    return "\n".join(line for row in rows for line in lines(*row, ""))


def as_html(passes: Sequence[PassReport]) -> html.Html:
    rows = [
        (
            html.tag("b", entry.title),
            *((len(entry.matched), len(entry.skipped)) if entry.matched or entry.skipped else ("", "")),
            html.join(*(html.tag("div", line) for line in entry.remarks())),
        )
        for entry in passes
    ]
    gathers = sum(entry.gathers.total() for entry in passes)
    return html.panel(
        html.table(["pass", "matched", "skipped", ""], rows, "<>>"),
        html.badge(f"fallback gathers: {gathers}", "warning" if gathers else "good"),
        _element("", _tree(passes), expanded=True),
    )


def _tree(passes: Sequence[PassReport]) -> _Node:
    root, known = _Node(), set[str]()
    for entry in passes:
        for path, name in entry.before.items():
            if join(entry.target, path) not in known:
                root.at(join(entry.target, path)).before = name
        for path in (*entry.before, *entry.after):
            root.at(join(entry.target, path)).after = entry.after.get(path)
            known.add(join(entry.target, path))
        for path, tone, text in _marks(entry):
            node = root.at(join(entry.target, path))
            node.marks.append((tone, f"{entry.name}: {text}" if text else entry.name))
    return root


def _marks(entry: PassReport) -> Iterator[tuple[str, html.Tone, str]]:
    """What there is to say of each module. A method is shown at the module that it belongs to."""
    methods = defaultdict(list)
    for path, done in entry.matched.items():
        module = _module_of(path, entry)
        swap = f"{entry.before.get(path)} -> {entry.after.get(path)}"  # the row shows that already
        methods[module, done.removeprefix(swap).removeprefix("; ")].append(path[len(module) :].lstrip("."))
    for (module, done), names in methods.items():
        yield module, "changed", f"{done} ({', '.join(filter(None, names))})" if any(names) else done
    for path, reason in entry.skipped.items():
        yield _module_of(path, entry), "warning", f"skipped, {reason}"
    for (path, operation), count in entry.gathers.items():
        yield _module_of(path, entry), "bad", f"gathered {count}x for {operation}"


def _module_of(path: str, entry: PassReport) -> str:
    while path and path not in entry.before and path not in entry.after:
        path = path.rpartition(".")[0]
    return path


def _element(name: str, node: _Node, expanded: bool = False) -> html.Html:
    classes = html.muted(node.classes) if node.before == node.after else html.tag("b", node.classes)
    line = html.join(name and html.code(name), " ", classes, *(_badge(*mark) for mark in node.marks))
    if not node.children:
        return html.tag("div", line)
    inner = [other for other in node.walk() if other is not node]
    tones = Counter(tone for other in inner for tone in {tone for tone, _ in other.marks})
    counts = [f"{tones[tone]} {what}" for tone, what in _INSIDE.items() if tones[tone]]
    summary = html.join(line, " ", html.muted(f"({', '.join([counted(len(inner), 'module'), *counts])})"))
    rows = (_element(*row, expanded=len(inner) <= _MOST_EXPANDED) for row in node.rows())
    return html.details(summary, html.tag("div", *rows, style="margin-left:1.5em"), expanded=expanded)


def _badge(tone: html.Tone, text: str) -> html.Html:
    return html.join(" ", html.badge(text, tone))
