"""From the arguments of ``plan`` to the meshes and the ranks that it simulates."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral
from typing import Any

from surgery.mesh.mesh import AXES
from surgery.registry.base import Pass

Sizes = dict[str, int]

# Each exchange of a simulated rank takes time for every other rank.
_MOST_RANKS = 4096
_MOST_MESHES = 128


def layouts(world_size: Any, mesh: Any, axes: Sequence[str], search: bool) -> dict[int, list[Sizes | None]]:
    """The meshes that the arguments of ``plan`` stand for, by world size. ``search`` asks for all."""
    if world_size is None and mesh is None:
        raise TypeError("plan needs world_size, such as world_size=64, or a mesh")
    sizes = [] if world_size is None else [_checked_size(size) for size in _listed(world_size, "world_size")]
    found: dict[int, list[Sizes | None]] = {}
    if mesh is not None:
        for given in map(_checked_mesh, _listed(mesh, "mesh")):
            found.setdefault(size := _checked_size(math.prod(given.values())), []).append(given)
        if sizes and set(sizes) != set(found):
            raise ValueError(
                f"the mesh has {' or '.join(map(str, found))} ranks, but world_size is {world_size}"
            )
        return found

    for size in sizes:
        every = search and axes and size > 1
        found[size] = list(islice(_factorings(size, axes), _MOST_MESHES + 1)) if every else [None]
        if sum(map(len, found.values())) > _MOST_MESHES:
            raise ValueError(f"there are over {_MOST_MESHES} meshes: give fewer sizes, or a list as mesh")
    return found


def axes_of(passes: Iterable[Pass]) -> list[str]:
    """The axes to divide the ranks among, in the usual order.

    A pass that names several of the usual axes shards over all of them together, so any one will do.
    """
    listed = [instance.axes for instance in passes]
    joint = [axes for axes in listed if len(axes) > 1 and set(axes) <= set(AXES)]
    found = [axis for axes in listed if axes not in joint for axis in axes]
    found += [axes[0] for axes in joint if set(axes).isdisjoint(found)]
    return list(dict.fromkeys([*(axis for axis in AXES if axis in found), *found]))


def checked_ranks(ranks: Any, world_size: int) -> Sequence[int] | None:
    """The ranks that the user asked for, if any."""
    if ranks is None or ranks == "all":
        return ranks and range(world_size)
    for rank in (listed := _listed(ranks, "ranks")):
        if not _is_whole(rank) or not -world_size <= rank < world_size:
            raise ValueError(f"ranks must be 'all' or ranks in a world of {world_size}, not {rank!r}")
    return sorted({int(rank) % world_size for rank in listed})


def _factorings(size: int, axes: Sequence[str]) -> Iterator[Sizes]:
    first, *others = axes
    if not others:
        yield {first: size}
        return
    for part in (part for part in range(1, size + 1) if size % part == 0):
        yield from ({first: part, **rest} for rest in _factorings(size // part, others))


def _listed(value: Any, name: str) -> Sequence[Any]:
    if not isinstance(value, (list, tuple, range)):
        return [value]
    if not value:
        raise ValueError(f"{name} is empty")
    return value


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _checked_size(size: Any) -> int:
    if not _is_whole(size):
        raise TypeError(f"world_size must be a whole number or a list of them, not {size!r}")
    if not 1 <= size <= _MOST_RANKS:
        raise ValueError(f"plan simulates 1 to {_MOST_RANKS} ranks, not {size}")
    return int(size)


def _checked_mesh(mesh: Any) -> Sizes:
    if not isinstance(mesh, Mapping) or not mesh:
        raise TypeError(
            f"plan takes a mesh such as {{'tile': 2, 'width': 2}} or a list of them, not {mesh!r}"
        )
    for axis, size in mesh.items():
        if not _is_whole(size) or size < 1:
            raise ValueError(f"mesh axis {axis!r} needs a positive whole number, not {size!r}")
    return {axis: int(size) for axis, size in mesh.items()}
