"""A stock diffusers pipeline, with passes on its transformer and on its VAE."""

import os
import runpy
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from helpers import assert_same

from surgery import Topology, apply_passes, report

EXAMPLE = Path(__file__).parents[2] / "examples/generate_video.py"


@pytest.mark.ranks(4)
@pytest.mark.parametrize("separate_vae", [False, True])
def test_wan_makes_the_same_video(separate_vae):
    example = runpy.run_path(str(EXAMPLE))
    pipe = example["small_pipeline"](torch.get_default_device())
    expected = example["generate"](pipe)
    assert expected.std() > 0.01
    mesh = Topology(cfg=2, tile=2, separate_vae=True) if separate_vae else None
    apply_passes(pipe, example["PASSES"], mesh=mesh)
    assert_same(example["generate"](pipe), expected)

    guidance, _, _, tiles = report(pipe).passes
    assert guidance.mesh == ("cfg=2, on ranks 0 to 1" if separate_vae else "cfg=2 x ulysses=2")
    assert not report(pipe).gathers
    if mesh is None or mesh.ranks("cfg"):
        assert "branch 2" in guidance.last_call
    if mesh is None or mesh.ranks("tile"):
        assert tiles.last_call.startswith("3 tiles on")


def test_two_nodes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""}  # both nodes would pick the same GPUs
    logs = [tmp_path / f"node{node}.log" for node in range(2)]
    with ExitStack() as stack:
        nodes = []
        for index, log in enumerate(logs):
            file = stack.enter_context(log.open("w"))
            command = [*launch, f"--node-rank={index}", EXAMPLE]
            nodes.append(
                stack.enter_context(subprocess.Popen(command, stdout=file, stderr=file, env=environment))
            )
            stack.callback(nodes[-1].terminate)
        codes = [node.wait(240) for node in nodes]
    output = "".join(log.read_text() for log in logs)
    assert codes == [0, 0], output
    assert "on Topology(cfg=2, tile=2, width=2, ulysses=2), 2 node(s)" in output
    assert float(output.partition("against one process: ")[2].split()[0]) < 1e-4
