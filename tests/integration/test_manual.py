"""Runs each Python block of the README and the guide by itself, on small models.

A block that follows ``<!-- ranks: N -->`` runs on every rank of a job, and any other as a plain script.
"""

import ast
import re
from pathlib import Path

import pytest
import torch
from support.manual import load_pipeline, stand_ins
from support.trainers import fresh_accelerate

import surgery

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^(?:<!-- ranks: (\d+) -->\n+)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks():
    """(page and line, code, ranks). The code is padded so that a traceback has the page's line numbers."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/guide/*.md"))]:
        text = page.read_text()
        found = list(FENCE.finditer(text))
        assert len(found) == text.count("```py") > 0, f"{page} has a block that would not run"
        for match in found:
            line = text.count("\n", 0, match.start(2))
            yield f"{page.relative_to(ROOT)}:{line}", "\n" * line + match[2], int(match[1] or 0)


ONE_CALL, *OTHERS = blocks()


def execute(place, code):
    """Returns the block's variables. It gets a small pipeline for a pretrained one, and two devices."""
    code = re.sub(r"\w+Pipeline\.from_pretrained", "load_pipeline", code)
    tree = ast.parse(re.sub(r"\bdevices=\d+", "devices=2", code))
    variables = stand_ins({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)})
    variables["__name__"] = "__main__"
    exec(compile(tree, str(ROOT / place.partition(":")[0]), "exec"), variables)
    return variables


def check(place, code):
    with fresh_accelerate():
        variables = execute(place, code)
    for name in variables.keys() & {"video", "loss"}:
        assert variables[name].isfinite().all(), name


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readme_opens_with_the_one_call():
    place, code, _ = ONE_CALL
    assert "surgery.parallelize(" in code
    torch.manual_seed(1)
    video = execute(place, code)["video"]
    torch.manual_seed(1)
    torch.testing.assert_close(video, load_pipeline()("a red fox in the snow").frames, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("place", "code", "ranks"), OTHERS, ids=[place for place, *_ in OTHERS])
def test_a_block_of_the_manual(place, code, ranks):
    if ranks:
        surgery.run(check, place, code, world_size=ranks)
    else:
        check(place, code)
