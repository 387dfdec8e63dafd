"""The base of every pass."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from surgery.rewrite.matching import Selectors
from surgery.rewrite.plan import Plan


@dataclass(frozen=True)
class Pass(ABC):
    """A frozen dataclass whose fields are its options, and whose ``plan`` says what to change.

    Options are checked against their annotations. Check ranges in ``__post_init__``.

    Args:
        include: Work only on these modules and those inside them. A type, a glob on the dotted path,
            a predicate of path and module, or a list of these.
        exclude: Leave these modules, and those inside them, alone. It wins over ``include``.
    """

    #: The mesh axes that the pass spreads work over.
    axes: ClassVar[tuple[str, ...]] = ()
    #: Names of passes that can't be on the same model.
    conflicts: ClassVar[tuple[str, ...]] = ()
    #: Names of passes that, if they are used too, must come earlier.
    after: ClassVar[tuple[str, ...]] = ()
    #: Names of passes that, if they are used too, must come later.
    before: ClassVar[tuple[str, ...]] = ()

    include: Selectors | None = field(default=None, kw_only=True)
    exclude: Selectors | None = field(default=None, kw_only=True)

    @abstractmethod
    def plan(self, plan: Plan) -> None:
        """Look at ``plan.model``, without changing it, and add edits to ``plan``."""
