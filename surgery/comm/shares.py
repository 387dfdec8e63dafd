"""Sharing out the ranks among passes that were given no mesh."""

import math
from collections.abc import Iterable, Sequence

from surgery.comm.group import Ranks
from surgery.comm.mesh import AXES, Mesh

#: The mesh axes of one pass.
Axes = Sequence[str]

# The passes of each pair divide their ranks between them by themselves, `vae_tile` even call by call.
# Where sizes have to be fixed, the second axis is the longer side.
_PAIRS = (("ring", "ulysses"), ("width", "tile"))
_ON_THEIR_OWN = ("data", "cfg", "pipeline", "tensor")


def share_out(passes: Iterable[Axes], ranks: Ranks) -> Mesh:
    """A mesh over ``ranks`` on which each family of axes gets an even share."""
    families = _families(passes)
    if families.keys().isdisjoint(_ON_THEIR_OWN):
        return Mesh({}, ranks, shared=True)
    shares, left = dict.fromkeys(families, 1), len(ranks)
    takers = [name for name in reversed(families) if name != "cfg"] or ["cfg"]
    if "cfg" in families and "cfg" not in takers and left % 2 == 0:  # guidance has two branches
        shares["cfg"], left = 2, left // 2
    for factor in reversed(_prime_factors(left)):
        shares[min(takers, key=shares.__getitem__)] *= factor

    sizes: dict[str, int] = {}
    for name, axes in families.items():
        short = shorter_side(shares[name])
        sizes |= zip(axes, (short, shares[name] // short) if len(axes) == 2 else (shares[name],))
    return Mesh({axis: sizes[axis] for axis in sorted(sizes, key=_talkativeness)}, ranks, shared=True)


def share_again(mesh: Mesh, earlier: Sequence[Axes], later: Sequence[Axes]) -> Mesh | None:
    """A mesh for more passes on which the ``earlier`` ones keep their ranks, if there is one."""
    wider = share_out([*earlier, *later], mesh.ranks)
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
    others = other_mesh.partition(*other_axes)
    return any(len({*part} & {*other}) > 1 for part in mesh.partition(*axes) for other in others)


def shorter_side(count: int) -> int:
    """Of the squarest grid with ``count`` cells."""
    return max(side for side in range(1, math.isqrt(count) + 1) if count % side == 0)


def _families(passes: Iterable[Axes]) -> dict[str, list[str]]:
    """The axes in use by family, the quietest first. A pass that spans families claims none."""
    used = {axis for axes in passes if len({_family(axis) for axis in axes}) == 1 for axis in axes}
    families = dict.fromkeys(_family(axis) for axis in sorted(used, key=_talkativeness))
    return {family[0]: [axis for axis in family if axis in used] for family in families}


def _family(axis: str) -> tuple[str, ...]:
    return next((pair for pair in _PAIRS if axis in pair), (axis,))


def _talkativeness(axis: str) -> tuple[int, str]:
    return AXES.index(axis) if axis in AXES else -1, axis


def _prime_factors(number: int) -> list[int]:
    """In ascending order."""
    factor = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if factor is None else [factor, *_prime_factors(number // factor)]
