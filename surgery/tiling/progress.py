"""A progress bar over the calls of the per-tile method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    def __init__(self, name: str) -> None:
        self.name = name
        self._bar: Any = None

    @contextmanager
    def showing(self, total: int | None) -> Iterator[None]:
        """Only the calls made inside are counted, which leaves out those of a dry run."""
        from tqdm.auto import tqdm

        with tqdm(total=total, desc=self.name, unit="call") as self._bar:
            try:
                yield
            finally:
                self._bar = None

    def count(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if self._bar is not None:
            self._bar.update()
        return result
