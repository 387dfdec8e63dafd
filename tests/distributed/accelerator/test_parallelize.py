"""``parallelize`` from a caller on the host, with ranks on the stand-in device."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import torch, surgery
from support.serving import Sampler, seeded
from torch.testing import assert_close

def placement(model, x):
    return x.device.type, model.net[0].weight.device.type, model.net[0].weight.local.numel()

def noise(_):
    return torch.randn(3, device="npu")

alone, seen = Sampler(), []
with torch.no_grad(), surgery.parallelize(alone, [0, 0], {"net": ["shard_weights"]}) as fast:
    assert fast.on_ranks(placement, torch.ones(1)) == ("npu", "npu", alone.net[0].weight.numel() // 2)

    def callback(_, step, tensors):
        seen.append(tensors["x"].device.type)
        return {"x": tensors["x"] + 1}

    def request(model):
        return model(generator=torch.Generator().manual_seed(1), callback=callback)

    assert_close(seeded(request, fast), seeded(request, alone))
    assert set(seen) == {"cpu"}
    fast.net[2] = alone.net[2] = torch.nn.Conv3d(4, 2, 1)
    assert_close(seeded(fast), seeded(alone))

    torch.manual_seed(7)
    expected = [noise(None).cpu() for _ in range(3)]
    for is_started in True, False:
        torch.npu.is_initialized = lambda: is_started
        torch.manual_seed(7)
        ours = [fast.on_ranks(noise) for _ in range(2)]
        assert_close([*ours, noise(None).cpu() if is_started else fast.on_ranks(noise)], expected)
"""


def test_the_model_inputs_and_noise_go_to_the_device_and_results_come_back(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import standin\nstandin._install()\n")
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    command, environment = [sys.executable, "-c", SCRIPT], {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stderr
