"""List the passes, those from other installed packages included, or show the options of some."""

import dataclasses
import inspect
import json
import textwrap
from argparse import ArgumentParser, Namespace
from typing import Any

from surgery.cli.loading import blaming_the_input
from surgery.display import text
from surgery.registry.base import Pass
from surgery.registry.compose import resolve
from surgery.registry.names import list_passes, lookup, name_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="passes to describe in full")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(options: Namespace) -> bool:
    """False if an installed pass can't be loaded."""
    with blaming_the_input():
        entries = [_describe(name) for name in options.names]
    entries = entries or [_describe_or_blame(name) for name in list_passes()]
    ok = not any("error" in entry for entry in entries)
    if options.json:
        print(json.dumps({"ok": ok, "passes": entries}, indent=2))
    elif options.names:
        print("\n\n".join(map(_in_full, entries)))
    else:
        rows = ((entry["name"], entry.get("error") or _summary(entry["doc"])) for entry in entries)
        print(text.table(["pass", "what it does"], rows))
    return ok


def _describe_or_blame(name: str) -> dict[str, Any]:
    try:
        return _describe(name)
    except (ImportError, TypeError, ValueError) as error:
        return {"name": name, "error": str(error)}


def _describe(name: str) -> dict[str, Any]:
    entry = lookup(name)
    members = [] if isinstance(entry, type) else resolve(name)
    classes: list[type[Pass]] = [entry] if isinstance(entry, type) else [type(member) for member in members]
    options = {
        field.name: {"type": _annotation(field.type), "default": _default(field)}
        for cls in classes
        for field in sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)
        if field.init
    }
    for member in members:  # a named list may set options
        options |= {k: options[k] | {"default": repr(v)} for k, v in vars(member).items() if k in options}
    names = [name_of(member) for member in members]
    return {
        "name": name,
        "doc": f"Short for {', '.join(names)}." if names else _doc(classes[0]),
        "members": names,
        "axes": list(dict.fromkeys(axis for cls in classes for axis in cls.axes)),
        "options": options,
    }


def _doc(cls: type[Pass]) -> str:
    """A dataclass without a docstring is given its signature for one."""
    doc = inspect.cleandoc(cls.__doc__ or "")
    return "" if doc.startswith(f"{cls.__name__}(") else doc.replace("``", "")


def _summary(doc: str) -> str:
    return " ".join(doc.partition("\n\n")[0].split())


def _annotation(hint: Any) -> str:
    if hint == Pass.__annotations__["include"]:
        return "globs on the module path"
    return (
        hint.__name__
        if type(hint) is type
        else str(hint).replace("typing.", "").replace("collections.abc.", "")
    )


def _default(field: "dataclasses.Field[Any]") -> str | None:
    """None for an option that must be given."""
    if field.default_factory is not dataclasses.MISSING:
        return repr(field.default_factory())
    return None if field.default is dataclasses.MISSING else repr(field.default)


def _in_full(entry: dict[str, Any]) -> str:
    rows = (
        (name, option["default"] or "(required)", option["type"]) for name, option in entry["options"].items()
    )
    parts = [
        entry["doc"],
        entry["axes"] and f"Mesh axes: {', '.join(entry['axes'])}",
        text.table(["option", "default", "type"], rows),
    ]
    return f"{entry['name']}\n" + textwrap.indent("\n\n".join(filter(None, parts)), "  ")
