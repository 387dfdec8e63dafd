"""``surgery passes`` and ``surgery verify``, with a pass from a separately installed package."""

import json
import subprocess
import sys
from argparse import ArgumentTypeError

import pytest
import torch
import transformers
from safetensors.torch import save_file
from vaes import build

from surgery.cli import main, syntax
from surgery.cli.inputs import read_inputs
from surgery.cli.models import load_model
from surgery.registry import names

REGISTERED = names.registered()  # before other tests add theirs

MODELS = """
import torch
from torch import nn

def plain():
    print("building")
    return nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU(), nn.Conv2d(2, 2, 3))

def with_inputs():
    return plain(), torch.randn(1, 2, 8, 9)

def broken():
    raise KeyError("no weights")
"""

PACKAGE = {
    "pyproject.toml": """
[project]
name = "smooth-passes"
version = "1.0"
entry-points."surgery.passes" = {smooth = "smooth_passes:Smooth"}
""",
    "smooth_passes.py": '''
from dataclasses import dataclass
import surgery, torch

@dataclass(frozen=True)
class Smooth(surgery.Pass):
    """Rounds the corner of each ReLU."""

    beta: float = 1.0

    def plan(self, plan):
        for path in plan.find(torch.nn.ReLU):
            plan.replace(path, torch.nn.Softplus(self.beta))
''',
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models")
    (folder / "cli_models.py").write_text(MODELS)
    build("sd")[0].save_pretrained(folder / "pipeline" / "vae")
    (folder / "pipeline" / "model_index.json").write_text('{"vae": ["diffusers", "AutoencoderKL"]}')
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "llama")
    save_file(
        {"input_ids": torch.arange(7)[None], "attention_mask": torch.ones(1, 7)}, folder / "in.safetensors"
    )
    return folder


@pytest.fixture
def surgery(folder, monkeypatch, capsys):
    """Runs a command in that folder, and gives its status with its JSON, or else with its text."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(names, "_registered", dict(REGISTERED))

    def run(command):
        status = main(command.split())
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in command else out + err

    return run


def test_passes(surgery):
    status, text = surgery("passes")
    assert status == 0 and "Short for patch_conv3d, fold_upsample, fold_padding, chunk, fast_conv" in text
    status, result = surgery("passes patch_conv3d --json")
    (entry,) = result["passes"]
    assert entry["axes"] == ["width"] and entry["options"]["dim"] == {
        "type": "str | int",
        "default": "'width'",
    }
    assert surgery("passes ulyses") == (2, "surgery passes: unknown pass 'ulyses'. Did you mean 'ulysses'?\n")


@pytest.mark.parametrize(
    "arguments",
    [
        "cli_models:with_inputs -p patch_conv3d:dim=height --gradients",
        "./cli_models.py:plain -p patch_conv3d,chunk -i 1x2x8x9 --dtype fp64",
        "pipeline --subfolder vae --method decode -p patch_conv3d -i 1,4,3,5 return_dict=false",
        "llama -p ulysses -i in.safetensors",
        "llama -p ring -i input_ids=1x9:int64 use_cache=False --gradients",
    ],
)
def test_verify_loads_each_kind_of_model(arguments, surgery):
    status, result = surgery(f"verify {arguments} --ranks 2 --strict --json")
    assert (status, result["ok"], result["world_size"]) == (0, True, 2)
    assert result["differences"][0]["tolerance"] == (1e-7 if "fp64" in arguments else 1e-4)


@pytest.mark.parametrize("shard_size", ["1GB", "5KB"])
@pytest.mark.parametrize("name", ["pipeline/vae", "llama"])
def test_a_folder_with_only_an_fp16_variant(name, shard_size, folder, tmp_path):
    original, _ = load_model(str(folder / name), None, torch.float16)
    original.save_pretrained(tmp_path, variant="fp16", max_shard_size=shard_size)
    model, _ = load_model(str(tmp_path), None, None)
    torch.testing.assert_close(model.state_dict(), original.float().state_dict(), rtol=0, atol=0)


def test_planning_allocates_no_large_input(tmp_path):
    save_file({"x": torch.ones(1 << 17)}, path := tmp_path / "x.safetensors")
    inputs, _ = read_inputs(["1x64x4096x4096x4096", str(path), "1x8:int64"], torch.half, for_planning=True)
    assert [(x.is_meta, x.dtype) for x in inputs] == [(True, torch.half)] * 2 + [(False, torch.int64)]


def test_a_hub_name_without_weights():
    model, _ = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, None, weights=False)
    assert type(model).__name__ == "LlamaForCausalLM" and all(p.is_meta for p in model.parameters())


def test_a_pass_from_an_installed_package(surgery, tmp_path, monkeypatch):
    for name, text in PACKAGE.items():
        (tmp_path / name).write_text(text)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    subprocess.run([*install, "--target", tmp_path / "site", tmp_path], check=True, timeout=120)
    assert surgery("passes smooth")[0] == 2
    monkeypatch.syspath_prepend(tmp_path / "site")

    assert "Rounds the corner of each ReLU." in surgery("passes")[1]
    status, result = surgery("verify cli_models:with_inputs -p patch_conv3d smooth --mesh width=2 --json")
    assert (status, result["culprit"]) == (1, "1")
    assert surgery("verify cli_models:with_inputs -p smooth:beta=1e6 --ranks 2")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./missing -p chunk", "is not a folder"),
        (". -p chunk", "has no config.json"),
        ("pipeline -p chunk", "name one of its models with --subfolder (vae)"),
        ("missing.py:plain -p chunk", "there is no file 'missing.py'"),
        ("no_such_module:plain -p chunk", "No module named 'no_such_module'"),
        ("cli_models:plan -p chunk", "Did you mean 'plain'"),
        ("cli_models:broken -p chunk", "KeyError: 'no weights'"),
        ("os:getcwd -p chunk", "must return an nn.Module"),
        ("cli_models:plain -p chunk", "the model needs inputs"),
        ("cli_models:plain -p chunk -i z.pt", "expected a shape such as"),
        ("cli_models:plain -p chunk -i z.safetensors", "can't read 'z.safetensors'"),
        ("cli_models:plain -p chunk -i x=in.safetensors", "it holds ['attention_mask', 'input_ids']"),
        ("cli_models:plain -p chunk -i 1x2:float33", "expected a dtype"),
        ("cli_models:plain -p chunk -i 1x3x8x8", "the original model fails on these inputs"),
        ("cli_models:with_inputs -p chunk:budgt=1", "Did you mean 'budget'"),
        ("cli_models:with_inputs -p chunk:4096", "expected NAME or NAME:OPTION=VALUE"),
        ("cli_models:with_inputs -p ulysses", "matched nothing"),
        ("cli_models:with_inputs -p chunk --method decode", "unknown path 'decode'"),
        ("cli_models:with_inputs -p chunk --tolerance nan", "tolerance must be"),
    ],
)
def test_bad_input_exits_with_2(arguments, message, surgery):
    status, result = surgery(f"verify {arguments} --ranks 2 --json")
    assert status == 2 and not result["ok"] and message in result["error"]


def test_spellings():
    expected = [("a", {"dim": -2, "exclude": ["*.norm", "x"], "on": True}), ("b", {})]
    for text in (
        "a:dim=-2,exclude=[*.norm,x],on=true,b",
        "a: dim = -2, exclude=['*.norm', \"x\"], on=True, b,",
    ):
        assert syntax.passes(text) == expected
    assert syntax.passes("['a', 'b']") == [("a", {}), ("b", {})]
    for text in "tile=2,width=4", "tile=2 x width=4", '{"tile": 2, "width": 4}':
        assert syntax.mesh(text) == {"tile": 2, "width": 4}
    for text in "2x4", "tile=2.5", "tile=2,tile=2", "tile=-2":
        with pytest.raises(ArgumentTypeError):
            syntax.mesh(text)
    shapes = ["2x3", "2,3", "(2, 3)", "[2, 3]", "2 X 3", "torch.Size([2, 3])"]
    args, kwargs = read_inputs([*shapes, "t=1:long", "n=3", "mask=2x3:bool"], torch.float16)
    assert {(x.shape, x.dtype) for x in args} == {((2, 3), torch.float16)}
    assert kwargs["t"].shape == (1,) and kwargs["n"] == 3 and kwargs["mask"].all()
