"""Which part of the package may use which, and what it makes public."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import surgery

ROOT = Path(__file__).parents[2]

#: From the bottom up. A part may import those in earlier rows.
LAYERS = [
    {"_classes"},
    {"_torch", "_files", "_names", "_scopes", "_stack", "display"},
    {"_symbols"},
    {"_meta", "_tree", "_device", "_digest"},
    {"_rng", "_code"},
    {"_snapshot", "comm"},
    {"mesh", "launch"},
    {"local", "rewrite"},
    {"sharding", "registry", "fx"},
    {"state"},
    {"layers", "checkpoint", "_pass_check"},
    {"tiling", "pipeline"},
    {"passes"},
    {"remote", "_pickles", "_callers", "_reducers"},
    {"api"},
    {"recipe", "training"},
    {"reporting"},
    {"analysis", "demo"},
    {"integrations", "exporting"},
    {"auto"},
    {"serving"},
    {"testing", "cli", "plot"},
    {"__init__", "__main__"},
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}


def sources():
    """Each file, with the part that it belongs to. Two parts are symlinked into the package."""
    for part in (ROOT / "surgery").iterdir():
        for file in sorted(part.rglob("*.py")) if part.is_dir() else [part] * (part.suffix == ".py"):
            yield file, part.stem


def imports(file):
    """Dotted names, also from inside functions."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    assert {part for _, part in sources()} == HEIGHT.keys()
    for file, part in sources():
        for name in imports(file):
            if name.startswith("surgery.") and (other := name.split(".")[1]) != part:
                assert HEIGHT[other] < HEIGHT[part], f"{file} imports {name}"
                assert part != "registry" or other != "local", f"{file} imports {name}"


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_files_import_each_other_in_a_circle():
    """An import inside a function or under ``TYPE_CHECKING`` counts too."""
    files = {module_name(file): file for file, _ in sources()}
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(file)} & files.keys()
        for module, file in files.items()
    }
    assert "surgery.comm.group" in graph["surgery.mesh.mesh"]
    TopologicalSorter(graph).prepare()  # its error lists the circle


def test_only_comm_talks_to_the_backend_and_private_torch_stays_in_one_place():
    for file, part in sources():
        names = list(imports(file))
        if part not in ("comm", "mesh", "launch", "_torch"):
            allowed = ["torch.distributed.checkpoint"] * (part == "training")
            assert not any(name.startswith("torch.distributed") for name in {*names} - {*allowed}), file
        if part != "_torch":
            names += re.findall(r"\btorch(?:\.\w+)+", file.read_text())
            private = [name for name in names if re.match(r"torch(?!\.ops\.aten)(\.\w+)*\._[a-zA-Z]", name)]
            assert not private, file


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    assert not [name for name in surgery.__all__ if not re.search(rf"\b{name}\b", manual)]
