"""``@pytest.mark.ranks(2, 3)`` runs a test's body on every rank of a real job, once for each world size."""

import inspect
from functools import partial

import pytest
import torch
from devices import running_on

from surgery.comm.launch import RankPool


def pytest_addoption(parser):
    parser.addoption("--trials", type=int, default=1, help="run the property tests this many times as long")
    parser.addoption("--device", help="run the tests on this device type, such as cuda or npu")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): run the test on every rank of a job of each size")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("world_size", marker.args, ids=lambda size: f"{size}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.get_closest_marker("ranks") is None:
        return None
    test, values = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(test).parameters}
    device = pyfuncitem.config.getoption("--device")
    values["pool"].run(torch_seeded, partial(test, **arguments), device, world_size=values["world_size"])
    return True


def torch_seeded(test, device):
    torch.manual_seed(0)
    with running_on(device):
        test()


@pytest.fixture(autouse=True)
def world_size():
    return 1


@pytest.fixture(scope="session", autouse=True)
def pool(request):
    """The processes start on first use."""
    with RankPool(4, device=request.config.getoption("--device") or "cpu", timeout=60) as ranks:
        yield ranks


@pytest.fixture
def trials(request):
    return request.config.getoption("--trials")


@pytest.fixture(autouse=True)
def seed(request):
    torch.manual_seed(0)
    with running_on(request.config.getoption("--device")):
        yield
