"""The calls that have made the model what it is, for new ranks to repeat."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from surgery.launch.channel import Message


@dataclass(eq=False)
class Entry:
    """A call, until it is in the log."""

    message: Message | None
    #: Those that gave the references among its arguments.
    needs: list["Entry"]
    #: By key, the caller's objects that it refers to.
    exported: dict[Any, Any]
    #: The digest of the weights after it, if it is a change.
    weights: int | None = None


class Log:
    """It is kept in a file, since a server that swaps adapters would fill its memory with them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._end = 0
        self.exported: dict[Any, Any] = {}
        #: Why the log can't restore the model, if it can't.
        self.gap: str | None = None
        #: The digest of the weights that it has to restore.
        self.weights: int | None = None

    def add(self, entries: Iterable[Entry]) -> None:
        """Write those that are new, and the ones that they need, in the order of the calls."""
        found: dict[Any, Entry] = {}
        stack = list(entries)
        while stack:
            if (entry := stack.pop()).message is not None and entry.message.content.number not in found:
                found[entry.message.content.number] = entry
                stack += entry.needs
        for _, entry in sorted(found.items()):
            try:
                self._file.seek(self._end)
                pickle.dump(entry.message, self._file)
                self._file.flush()
                self._end = self._file.tell()
            except OSError as error:
                self.gap = f"a change could not be logged ({error})"
            self.exported |= entry.exported
            self.weights = self.weights if entry.weights is None else entry.weights
            entry.message, entry.needs = None, []

    def __iter__(self) -> Iterator[Message]:
        self._file.seek(0)
        while self._file.tell() < self._end:
            yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
