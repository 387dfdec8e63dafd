from functools import partial

import pytest
import torch
from devices import running_on
from support.replanning import running_with_checked_plans

from surgery import RankPool

pytest_plugins = ["surgery.testing"]


def pytest_addoption(parser):
    parser.addoption("--trials", type=int, default=1, help="run the property tests this many times as long")
    parser.addoption("--device", help="run the tests on this device type, such as cuda or npu")


def pytest_generate_tests(metafunc):
    """Each trial is a test of its own, with its own seeds and its own timeout."""
    if "trial" in metafunc.fixturenames:
        metafunc.parametrize("trial", range(metafunc.config.getoption("--trials")), ids="trial{}".format)


@pytest.fixture(scope="session", autouse=True)
def pool(request):
    with RankPool(4, device=request.config.getoption("--device") or "cpu", timeout=60) as ranks:
        yield ranks


@pytest.fixture(autouse=True)
def rank_context(request):
    """The long mode of the property tests also checks each cached plan against a fresh one."""
    is_long = "trial" in request.fixturenames and request.config.getoption("--trials") > 1
    running = running_with_checked_plans if is_long else running_on
    return partial(running, request.config.getoption("--device"))


@pytest.fixture
def trials(request):
    return request.config.getoption("--trials")


@pytest.fixture(autouse=True)
def seed(request):
    torch.manual_seed(0)
    with running_on(request.config.getoption("--device")):
        yield
