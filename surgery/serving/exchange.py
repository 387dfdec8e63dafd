"""One of the caller's calls, and what the ranks have made of it."""

from dataclasses import dataclass, field
from typing import Any

from surgery.launch.channel import Message
from surgery.launch.pool import RankError
from surgery.serving.endpoint import Call
from surgery.serving.errors import Raised
from surgery.serving.log import Entry
from surgery.serving.reference import Kind


@dataclass(eq=False)
class Exchange:
    message: Message
    #: The number of ranks.
    size: int
    #: It, as the log would have it.
    entry: Entry | None = None
    #: The mutable parts of its arguments.
    nodes: list[Any] = field(default_factory=list)
    #: By rank.
    answers: dict[int, Message] = field(default_factory=dict)
    #: The ranks' own calls. One is served when all ranks have made it.
    asking: dict[int, Message] = field(default_factory=dict)
    #: The changes that its callbacks have made.
    changes: list[Entry] = field(default_factory=list)

    @property
    def call(self) -> Call:
        call: Call = self.message.content
        return call

    @property
    def workers(self) -> int:
        """How many ranks run it. The others only answer."""
        return 1 if self.call.kind is Kind.SAVE else self.size

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == self.size

    @property
    def is_asked(self) -> bool:
        return len(self.asking) == self.workers and len({x.content.name for x in self.asking.values()}) == 1

    @property
    def has_waiting_ranks(self) -> bool:
        """Whether any have done their part, so that the others should soon have too."""
        return 0 in self.answers if self.workers == 1 else bool(self.answers or self.asking)

    @property
    def is_deadlocked(self) -> bool:
        """Whether some ranks wait for a callback that others will never ask for."""
        return bool(self.asking) and len(self.asking) + len(self.answers) == self.size and not self.is_asked

    @property
    def failures(self) -> dict[int, Raised]:
        return {rank: x.content.raised for rank, x in self.answers.items() if x.content.raised}

    @property
    def culprit(self) -> int | None:
        """The first rank with an error of its own."""
        failures = self.failures
        return min(failures, key=lambda rank: (failures[rank].is_echo, rank), default=None)

    @property
    def is_in_step(self) -> bool:
        """Whether all ranks have returned, or all have raised. Otherwise their models may differ."""
        failures = self.failures.values()
        failed = sum(not raised.is_late for raised in failures)
        return failed in (0, self.workers, self.size) and not any(raised.is_fatal for raised in failures)

    def tracebacks(self) -> dict[int, str]:
        culprit = self.culprit
        return {rank: x.traceback for rank, x in self.failures.items() if rank == culprit or not x.is_echo}

    def disagreement(self) -> RankError:
        """Where each rank is."""

        def state(rank: int) -> str:
            if rank in self.failures:
                return self.failures[rank].traceback
            if rank in self.asking:
                return f"waits for the caller's {self.asking[rank].content.name}, which all ranks must call"
            return f"has {'finished' if rank in self.answers else 'not come to an end in'} {self.call.name}"

        return RankError({rank: state(rank) for rank in range(self.size)})
