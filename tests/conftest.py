import pytest
import torch

pytest_plugins = ["surgery.testing"]


def pytest_addoption(parser):
    parser.addoption("--trials", type=int, default=1, help="run the property tests this many times as long")


@pytest.fixture
def trials(request):
    return request.config.getoption("--trials")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
