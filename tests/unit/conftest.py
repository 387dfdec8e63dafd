import subprocess
import sys
from multiprocessing.process import BaseProcess

import pytest

from surgery import RankPool


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    """Fails a test that runs a job on ranks or starts Python. ``except Exception`` can't hide that."""
    start_program = subprocess.Popen.__init__

    def refuse(*_, **__):
        pytest.fail("a unit test must stay in one process: move it to tests/distributed or tests/integration")

    def start_all_but_python(self, args, *more, **options):
        if sys.executable in str(args):
            refuse()
        start_program(self, args, *more, **options)

    monkeypatch.setattr(RankPool, "run", refuse)
    monkeypatch.setattr(BaseProcess, "start", refuse)
    monkeypatch.setattr(subprocess.Popen, "__init__", start_all_but_python)
