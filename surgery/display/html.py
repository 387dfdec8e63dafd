"""HTML for notebooks. A plain string is always text; only what these functions return is markup."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Literal

# Translucent, so that they suit a light and a dark theme.
TONES = {"good": "#2e9e5b40", "bad": "#e0443e48", "warning": "#e8a31748", "changed": "#3b82f630"}
NEUTRAL = "#88888822"
Tone = Literal["good", "bad", "warning", "changed"]


class Html(str):
    """Markup, which is not escaped again."""


def join(*children: object) -> Html:
    """One child after the other. ``None`` is left out."""
    return Html("".join(c if isinstance(c, Html) else escape(str(c)) for c in children if c is not None))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. A trailing underscore is dropped from an attribute's name, as in ``class_``."""
    listed = "".join(f' {key.rstrip("_")}="{escape(str(value))}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>{join(*children)}</{name}>")


def code(text: object) -> Html:
    return tag("code", text)


def muted(text: object) -> Html:
    return tag("span", text, style="opacity:.65")


def badge(text: object, tone: Tone) -> Html:
    return tag("span", text, style=f"background:{TONES[tone]};border-radius:3px;padding:0 .3em")


def details(summary: object, *children: object, expanded: bool = False) -> Html:
    heading = tag("summary", summary, style="cursor:pointer;display:list-item")
    return tag("details", heading, *children, **({"open": ""} if expanded else {}))


def table(headings: Sequence[object], rows: Iterable[Sequence[object]], align: str = "") -> Html:
    """``align`` has a ``<`` or a ``>`` for each column. The default is left."""

    def line(name: str, cells: Sequence[object]) -> Html:
        sides = ("right" if mark == ">" else "left" for mark in align.ljust(len(cells)))
        styles = (f"text-align:{side};padding:.2em .6em" for side in sides)
        return tag("tr", *(tag(name, cell, style=style) for cell, style in zip(cells, styles)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("table", tag("thead", line("th", headings)), body, style="margin:.4em 0")


def panel(*children: object) -> Html:
    """The outermost element, with each child on a line. Dollar signs in it are not taken for formulas."""
    lines = (tag("div", child, style="margin:.3em 0") for child in children if child is not None)
    return tag("div", *lines, class_="tex2jax_ignore mathjax_ignore", style="line-height:1.5")
