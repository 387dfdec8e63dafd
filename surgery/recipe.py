"""The arguments of ``apply_passes`` as a JSON file."""

import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from surgery._files import PathLike, parse_json, read_json, replacing
from surgery._names import unknown
from surgery.api import Passes, apply_passes
from surgery.mesh.mesh import AXES, check_sizes, is_by_path
from surgery.mesh.topology import Topology
from surgery.registry.base import Pass
from surgery.registry.compose import check_together, resolve
from surgery.registry.names import list_passes, name_of

T = TypeVar("T")

VERSION = 1
MAX_BYTES = 1 << 20
#: How many lists and dicts an option's value may have inside each other.
MAX_DEPTH = 16

_KEYS = ("version", "passes", "mesh", "topology", "strict")


@dataclass(frozen=True)
class Recipe:
    """Passes with their options and a mesh, which can be saved, and applied to any model.

    The arguments are those of ``apply_passes``. They are checked at once, and ``passes`` is kept as
    ``(name, options)`` pairs with the options that differ from the defaults.
    """

    passes: Passes | Mapping[str, Passes]
    mesh: Mapping[str, int] | Mapping[str, Mapping[str, int]] | Topology | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        by_path = self.passes if isinstance(self.passes, Mapping) else {"": self.passes}
        if not by_path or not all(isinstance(path, str) for path in by_path):
            raise ValueError(f"a dict of passes needs dotted paths as keys, not {list(by_path)}")
        instances = {path: resolve(items) for path, items in by_path.items()}
        for listed in instances.values():
            check_together(listed)
        pairs = {path: [_as_pair(item) for item in listed] for path, listed in instances.items()}
        object.__setattr__(self, "passes", pairs if isinstance(self.passes, Mapping) else pairs[""])

        if isinstance(self.mesh, Mapping):
            axes = [*AXES, *(axis for listed in instances.values() for item in listed for axis in item.axes)]
            object.__setattr__(self, "mesh", _checked_mesh(self.mesh, axes, instances))
        elif not isinstance(self.mesh, Topology | None):
            raise TypeError(f"the mesh of a recipe is a dict of sizes or a Topology, not {self.mesh!r}")
        if not isinstance(self.strict, bool):
            raise TypeError(f"strict must be true or false, not {self.strict!r}")

    def apply(self, model: T) -> T:
        """Rewrite ``model`` in place, as ``apply_passes`` does, and return it."""
        return apply_passes(model, self.passes, mesh=self.mesh, strict=self.strict)

    def to_json(self) -> str:
        """The text that ``save`` writes."""
        content: dict[str, Any] = {"version": VERSION, "passes": self.passes}
        if isinstance(self.mesh, Topology):
            content["topology"] = _changed_fields(self.mesh)
        elif self.mesh is not None:
            content["mesh"] = self.mesh
        text = json.dumps(content | {"strict": self.strict}, indent=2) + "\n"
        if len(text) > MAX_BYTES:
            raise ValueError(f"the recipe has {len(text)} bytes, and one that is read may have {MAX_BYTES}")
        return text

    @staticmethod
    def from_json(text: str) -> "Recipe":
        """The inverse of ``to_json``. A ``ValueError`` says what is wrong with the text."""
        try:
            return _from_content(parse_json(text.encode(), MAX_BYTES))
        except (TypeError, ValueError) as error:
            raise ValueError(f"can't use the recipe: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write the file atomically. One rank may call this alone."""
        with replacing(Path(path).expanduser()) as file:
            file.write(self.to_json().encode())

    @staticmethod
    def load(path: PathLike) -> "Recipe":
        """Read a file that ``save`` wrote, or one written by hand."""
        try:
            return _from_content(read_json(Path(path).expanduser(), MAX_BYTES))
        except (TypeError, ValueError) as error:
            raise ValueError(f"can't use the recipe {path}: {error}") from None


def _checked_mesh(mesh: Mapping[str, Any], axes: list[str], paths: Collection[str]) -> dict[str, Any]:
    if not is_by_path(mesh):
        check_sizes(mesh, axes)
        return dict(mesh)
    _check_keys(mesh, paths, "path in the mesh")
    for path, sizes in mesh.items():
        if not isinstance(sizes, Mapping):
            raise TypeError(f"the mesh for {path!r} must be a dict of sizes, not {sizes!r}")
        check_sizes(sizes, axes)
    return {path: dict(sizes) for path, sizes in mesh.items()}


def _from_content(content: Any) -> Recipe:
    if not isinstance(content, dict) or "version" not in content:
        raise ValueError(f'expected an object such as {{"version": {VERSION}, "passes": ["ulysses"]}}')
    if type(content["version"]) is not int or content["version"] != VERSION:
        raise ValueError(f"its format version is {content['version']!r}, and this release reads {VERSION}")
    _check_keys(content, _KEYS, "key")
    if "passes" not in content:
        raise ValueError('it has no "passes"')
    mesh = content.get("mesh")
    if (degrees := content.get("topology")) is not None:
        if mesh is not None:
            raise ValueError('it has both "mesh" and "topology": keep one')
        if not isinstance(degrees, dict):
            raise ValueError(f'"topology" must be an object such as {{"ulysses": 2}}, not {degrees!r}')
        _check_keys(degrees, tuple(field.name for field in dataclasses.fields(Topology)), "topology key")
        mesh = Topology(**degrees)
    return Recipe(content["passes"], mesh, content.get("strict", False))


def _check_keys(content: Mapping[str, Any], valid: Collection[str], what: str) -> None:
    for key in content:
        if key not in valid:
            raise unknown(what, key, valid)


def _as_pair(instance: Pass) -> tuple[str, dict[str, Any]]:
    if (name := name_of(instance)) not in list_passes():
        raise ValueError(f"a recipe refers to passes by name, and {name} has none: see register_pass")
    options = _changed_fields(instance).items()
    return name, {option: _plain(value, f"option {option!r} of {name}") for option, value in options}


def _changed_fields(instance: Any) -> dict[str, Any]:
    values = ((field, getattr(instance, field.name)) for field in dataclasses.fields(instance) if field.init)
    return {
        field.name: value
        for field, value in values
        if type(value) is not type(field.default) or value != field.default
    }


def _plain(value: Any, where: str, depth: int = 0) -> Any:
    """``value`` as it will come back from JSON."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, Path):
        return str(value)
    if depth == MAX_DEPTH:
        raise ValueError(f"{where} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, (list, tuple)):
        return [_plain(item, where, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        return {key: _plain(item, where, depth + 1) for key, item in value.items()}
    raise TypeError(
        f"{where} has {value!r}, which JSON can't hold. A recipe takes strings, finite numbers, booleans, "
        "None, lists, and dicts with strings as keys; select modules by a glob on their path."
    )
