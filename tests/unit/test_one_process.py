"""The guard that keeps this folder quick."""

import multiprocessing
import subprocess
import sys

import pytest

import surgery


@pytest.mark.parametrize(
    "start",
    [
        lambda: surgery.run(print, world_size=2),
        lambda: subprocess.run([sys.executable, "-c", ""]),
        lambda: multiprocessing.Process().start(),
    ],
    ids=["ranks", "subprocess", "multiprocessing"],
)
def test_a_unit_test_cannot_start_processes(start):
    with pytest.raises(pytest.fail.Exception, match="must stay in one process"):
        start()
