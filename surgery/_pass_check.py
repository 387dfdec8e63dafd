"""Checking that all ranks ask ``apply_passes`` for the same thing, before any of them starts on it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from surgery._digest import digest
from surgery._tree import ATOMS
from surgery.comm.comparison import check_alike, check_equal
from surgery.comm.descriptions import weight_forms, weight_values
from surgery.comm.group import Ranks
from surgery.comm.session import Session, first_message_of
from surgery.comm.simulation import simulation
from surgery.comm.world import position, settings
from surgery.mesh.mesh import AXES, Mesh
from surgery.registry.base import Pass
from surgery.registry.choosing import Assignment, ChoosingPass, Chosen
from surgery.registry.names import name_of
from surgery.rewrite.matching import Selectors, select


@contextmanager
def same_passes(assignments: Mapping[str, Assignment], earlier: Mesh | None = None) -> Iterator[Ranks]:
    """Gives the ranks that have made this call together. Passes that spread nothing need no other rank.

    Args:
        earlier: The mesh that the models are on already, which stands in for an automatic one.
    """
    passes = {path: assignment.passes for path, assignment in assignments.items()}
    meshes = [assignment.mesh for assignment in assignments.values()]
    is_common = all(other == meshes[0] for other in meshes)
    mesh = meshes[0] if is_common else Mesh.of(None)
    if is_common and earlier is not None and isinstance(mesh, Mesh) and mesh.automatic:
        mesh = earlier
    axes = dict.fromkeys(axis for listed in passes.values() for item in listed for axis in _axes(item))
    if not axes or simulation() or (isinstance(mesh, Mesh) and len(mesh.partition(*axes)[0]) == 1):
        yield (position()[0],)
        return
    # A DeviceMesh has its process groups already, so the ranks along its other axes need not take part.
    given = mesh if isinstance(mesh, Mesh) and mesh.given_groups else Mesh.of(None)
    ranks = tuple(sorted(next(part for part in given.partition(*axes) if position()[0] in part)))
    names = {
        path: [name_of(x) for x in listed if not isinstance(x, Chosen)] for path, listed in passes.items()
    }
    call = (
        f"apply_passes({names[''] if [*names] == [''] else names}) on "
        + (str(mesh) if is_common else "; ".join(map(str, meshes)))
        + ", debugging" * settings().debug
    )
    with Session.of(ranks).queue.admitted("apply_passes"):
        with first_message_of("apply_passes", ranks):
            check_equal({"what they call": call}, ranks)
        yield ranks


def _axes(instance: Pass) -> Sequence[str]:
    return AXES if isinstance(instance, ChoosingPass) else instance.axes


def check_same_model(
    model: nn.Module, passes: Sequence[Pass], mesh: Mesh, strict: bool, ranks: Ranks
) -> None:
    """Ranks that work together need the same options and weights. Other ranks may have their own."""
    if len(ranks) == 1 or not (axes := dict.fromkeys(axis for instance in passes for axis in instance.axes)):
        return
    teams = [team for team in mesh.partition(*axes) if {*team} <= {*ranks}]
    descriptions = {"strict": str(strict)} | weight_forms(model)
    for index, instance in enumerate(passes):
        for name, text in _options(instance, model).items():
            descriptions[f"the option {name} of {name_of(instance)} (pass {index + 1})"] = text
    check_equal(descriptions, ranks, teams=teams)
    if settings().debug:
        check_alike(weight_values(model, samples=False), ranks, teams=teams, exactly=True, if_present=True)


def _options(instance: Pass, model: nn.Module) -> dict[str, str]:
    """Of a pass that spreads nothing, only the choice of modules matters to other ranks."""
    fields = dataclasses.fields(instance) if instance.axes else ()
    names = [field.name for field in fields if field.compare and not field.metadata.get("per_rank")]
    return {name: _text(getattr(instance, name, None)) for name in names} | {
        "include": _selection(instance.include, model),
        "exclude": _selection(instance.exclude, model),
    }


def _selection(selectors: Selectors | None, model: nn.Module) -> str:
    if selectors is None:
        return "None"
    text = str(paths := list(select(model, selectors)))
    return text if len(paths) <= 8 else f"{len(paths)} modules with the checksum {digest(text.encode()):014x}"


def _text(value: Any) -> str:
    """The same on every rank for what was written alike, as a ``repr`` with an address is not."""
    if isinstance(value, ATOMS):
        return value.type if isinstance(value, torch.device) else repr(value)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, (Set, Mapping)):
        return f"{{{', '.join(sorted(map(_text, value.items() if isinstance(value, Mapping) else value)))}}}"
    return str(getattr(value, "__qualname__", type(value).__qualname__))
