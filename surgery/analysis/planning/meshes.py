"""Which meshes and which of their ranks are simulated."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral
from typing import Any

from surgery.analysis.planning.costs import mesh_name
from surgery.comm.mesh import AXES

Sizes = dict[str, int]

# The engine's bookkeeping for one exchange grows with the square of the ranks.
MOST_RANKS = 4096
_MOST_MESHES = 128
_ALL_RANKS_UP_TO = 4


def layouts(world_size: Any, mesh: Any, axes: Iterable[str], search: bool) -> list[tuple[int, Sizes | None]]:
    """The world sizes and meshes that the arguments of ``plan`` stand for. ``search`` asks for all."""
    if mesh is not None:
        meshes = [_checked_mesh(one) for one in _listed(mesh, "mesh")]
        found: Iterable[tuple[int, Sizes | None]] = [
            (_checked_size(math.prod(m.values())), m) for m in meshes
        ]
        wanted = None if world_size is None else [*map(_checked_size, _listed(world_size, "world_size"))]
        for size, sizes in found:
            if wanted is not None and size not in wanted:
                raise ValueError(
                    f"the mesh {mesh_name(size, sizes)} has {size} ranks, but world_size is {world_size}"
                )
    elif world_size is None:
        raise TypeError("plan needs world_size, such as world_size=64, or a mesh")
    else:
        order = [*(axis for axis in AXES if axis in axes), *(axis for axis in axes if axis not in AXES)]
        found = (
            (size, sizes)
            for size in dict.fromkeys(map(_checked_size, _listed(world_size, "world_size")))
            for sizes in (_factorings(size, order) if search and order and size > 1 else [None])
        )
    if len(listed := list(islice(found, _MOST_MESHES + 1))) > _MOST_MESHES:
        raise ValueError(
            f"there are over {_MOST_MESHES} meshes to simulate: give fewer sizes, or a list as mesh"
        )
    return listed


def sample(ranks: Any, world_size: int) -> list[int]:
    """The ranks to simulate.

    The first ranks get the larger pieces and the dearest tiles, and the second has two neighbours. The
    last gets what is left over.
    """
    if ranks is None:
        return list(range(world_size)) if world_size <= _ALL_RANKS_UP_TO else [0, 1, world_size - 1]
    if ranks == "all":
        return list(range(world_size))
    listed = _listed(ranks, "ranks")
    for rank in listed:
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
    if not 1 <= size <= MOST_RANKS:
        raise ValueError(f"plan simulates 1 to {MOST_RANKS} ranks, not {size}")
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
