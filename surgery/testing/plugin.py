"""``@pytest.mark.ranks(2, 3)`` runs a test's body on every rank of a real job, once for each world size."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pytest
import torch

from surgery.launch.pool import RankError, RankPool


@pytest.fixture(scope="session", autouse=True)
def pool() -> Iterator[RankPool]:
    """Four CPU ranks for ``ranks``, ``surgery.run`` and the assertions. They start on first use."""
    with RankPool(4, device="cpu", timeout=60) as ranks:
        yield ranks


@pytest.fixture(autouse=True)
def world_size() -> int:
    """The number of ranks that this test's body runs on."""
    return 1


@pytest.fixture(autouse=True)
def rank_context() -> Callable[[], AbstractContextManager[Any]]:
    """Makes the context in which each rank runs a test's body. Override it to set a rank up."""
    return nullcontext


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(*sizes): run the test on every rank of a job of each size")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker("ranks"):
        if not marker.args:  # pytest would skip the test
            pytest.fail("the ranks marker needs a world size, as in ranks(2)", pytrace=False)
        metafunc.parametrize("world_size", marker.args, ids=lambda size: f"{size}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if pyfuncitem.get_closest_marker("ranks") is None:
        return None
    test, values = pyfuncitem.obj, dict[str, Any](pyfuncitem.funcargs)
    arguments = {name: values[name] for name in inspect.signature(test).parameters if name in values}
    try:
        skips = values["pool"].run(
            _seeded, partial(test, **arguments), values["rank_context"], world_size=values["world_size"]
        )
    except RankError as error:
        raise error.with_traceback(None) from None  # the rank's traceback is the one to read
    if reason := next(filter(None, skips), None):
        pytest.skip(reason)
    return True


def _seeded(test: Callable[[], object], context: Callable[[], AbstractContextManager[Any]]) -> str | None:
    """Returns why the test skipped itself, if it did."""
    torch.manual_seed(0)
    try:
        with context():
            test()
    except pytest.skip.Exception as skipped:
        return str(skipped) or "skipped on a rank"
    return None
