"""The automatic mesh, for passes that were given none."""

import math
from collections.abc import Iterable, Sequence

from surgery.comm.group import Ranks
from surgery.mesh.mesh import AXES, Mesh, spanned

#: The mesh axes of one pass.
Axes = Sequence[str]

# The passes of each pair divide their ranks between them by themselves, `vae_tile` even call by call.
# Where sizes have to be fixed, the second axis is the longer side.
_PAIRS = (("ring", "ulysses"), ("width", "tile"))
_ON_THEIR_OWN = ("data", "cfg", "pipeline", "tensor")


def automatic_mesh(passes: Iterable[Axes], ranks: Ranks) -> Mesh:
    """A mesh over ``ranks`` on which each family of axes gets about as many."""
    families = _families(passes)
    if families.keys().isdisjoint(_ON_THEIR_OWN):
        return Mesh({}, ranks, shared=True)
    degrees, left = dict.fromkeys(families, 1), len(ranks)
    takers = [name for name in reversed(families) if name != "cfg"] or ["cfg"]
    if "cfg" in families and "cfg" not in takers and left % 2 == 0:  # guidance has two branches
        degrees["cfg"], left = 2, left // 2
    for factor in reversed(_prime_factors(left)):
        degrees[min(takers, key=degrees.__getitem__)] *= factor

    sizes: dict[str, int] = {}
    for name, axes in families.items():
        short = shorter_side(degrees[name])
        sizes |= zip(axes, (short, degrees[name] // short) if len(axes) == 2 else (degrees[name],))
    return Mesh({axis: sizes[axis] for axis in sorted(sizes, key=_order)}, ranks, shared=True)


def extended_mesh(mesh: Mesh, earlier: Sequence[Axes], later: Sequence[Axes]) -> Mesh | None:
    """A mesh for more passes on which the ``earlier`` ones keep their ranks, if there is one."""
    wider = automatic_mesh([*earlier, *later], mesh.ranks)
    if wider == mesh or len(mesh.ranks) == 1:
        return wider
    taken = _families(earlier).keys()
    if taken and taken != _families([*earlier, *later]).keys():
        return None
    return wider if all(wider.partition(*axes) == mesh.partition(*axes) for axes in earlier) else None


def collide(mesh: Mesh, axes: Axes, other_mesh: Mesh, other_axes: Axes) -> bool:
    """Whether two passes of different families would each divide the work between the same two ranks."""
    families = _families([axes, other_axes])
    if len(families) < 2 or families.keys().isdisjoint(_ON_THEIR_OWN):
        return False
    others = other_mesh.partition(*spanned(other_axes))
    return any(len({*part} & {*other}) > 1 for part in mesh.partition(*spanned(axes)) for other in others)


def shorter_side(count: int) -> int:
    """The shorter side of the squarest grid with ``count`` cells."""
    return max(side for side in range(1, math.isqrt(count) + 1) if count % side == 0)


def _families(passes: Iterable[Axes]) -> dict[str, list[str]]:
    """The axes that the passes use, grouped by ``_family``, in the order of ``AXES``.

    A pass whose axes span several families, such as ``shard_weights``, asks for no ranks of its own.
    """
    used = {axis for axes in passes if len({_family(axis) for axis in axes}) == 1 for axis in axes}
    families = dict.fromkeys(_family(axis) for axis in sorted(used, key=_order))
    return {family[0]: [axis for axis in family if axis in used] for family in families}


def _family(axis: str) -> tuple[str, ...]:
    """The axes that divide their ranks with ``axis``, itself included."""
    return next((pair for pair in _PAIRS if axis in pair), (axis,))


def _order(axis: str) -> tuple[int, str]:
    return AXES.index(axis) if axis in AXES else -1, axis


def _prime_factors(number: int) -> list[int]:
    """The prime factors of ``number``, in ascending order."""
    factor = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if factor is None else [factor, *_prime_factors(number // factor)]
