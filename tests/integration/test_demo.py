"""The command line, the example and the notebooks, as a user runs them."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from safetensors.torch import save_file
from vaes import build

from surgery.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my pipeline")
    build("wan")[0].save_pretrained(folder / "vae")
    return folder


def test_demo_with_a_folder_and_latents(pipeline, tmp_path, capsys):
    save_file({"z": torch.randn(4, 1, 4, 37).bfloat16()}, tmp_path / "z.safetensors")
    assert main(["demo", "--model", str(pipeline), "--latents", str(tmp_path / "z.safetensors")]) == 0
    out = capsys.readouterr().out
    assert "2 tiles on" in out and re.search(r"rank 1 .* s +\d+ MB", out) and "(1, 3, 1, 32, 296)" in out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "can't read --latents"),
        (b"", "can't read --latents"),
        (b"PK\x03\x04 a zip, as torch.save writes", "as a safetensors file"),
        ({"a": torch.ones(1), "b": torch.ones(1)}, "it holds ['a', 'b']"),
        ({"latents": torch.ones(1, 5, 1, 2, 2)}, "this VAE takes (batch, 4, frames, height, width)"),
        ({"latents": torch.ones(1, 4, 1, 2, 2).long()}, "floating-point"),
        ({"latents": torch.full((1, 4, 1, 2, 2), torch.nan)}, "finite"),
    ],
)
def test_bad_latents(content, message, pipeline, tmp_path, capsys):
    path = tmp_path / "z.safetensors"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        save_file(content, path)
    assert main(["demo", "--model", str(pipeline / "vae"), "--latents", str(path)]) == 2
    assert message in capsys.readouterr().err


def test_bad_model_folders(tmp_path, capsys):
    for folder, message in (tmp_path, "no config.json"), (tmp_path / "missing", "is not a folder"):
        assert main(["demo", "--model", str(folder)]) == 2
        assert message in capsys.readouterr().err


def test_the_example_under_torchrun(tmp_path):
    (tmp_path / "registry.py").write_text("raise ImportError('the user has a module of this name')\n")
    script = tmp_path / "decode_video.py"
    script.write_text((ROOT / "examples/decode_video.py").read_text())
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run([*launch, script], capture_output=True, text=True, timeout=240, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "tile=1 x width=2" in done.stdout and float(done.stdout.split()[-1]) < 1e-4


def test_notebooks_run_in_fresh_kernels():
    """Side by side, because each spends most of its time importing."""

    def pictures(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
        return sum("image/png" in output.get("data", ()) for output in outputs)

    def execute(path):
        notebook = nbformat.read(path, as_version=4)
        stored, client = pictures(notebook), NotebookClient(notebook, timeout=240)
        kernel = client.create_kernel_manager()
        kernel.transport, kernel.ip = "ipc", f"{sockets}/{path.stem}"  # no race for free ports
        assert pictures(client.execute()) == stored > 0, path.name

    with TemporaryDirectory() as sockets, ThreadPoolExecutor(3) as threads:
        assert list(threads.map(execute, sorted(ROOT.glob("notebooks/*.ipynb"))))


def test_the_core_imports_no_model_library():
    optional = {"diffusers", "transformers", "matplotlib", "pytest"}
    code = f"import sys, surgery.cli, surgery.testing; assert not {optional} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
