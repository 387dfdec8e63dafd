"""``make accelerator-check``, in its mode for the CPU."""

from unittest import mock

import pytest
import torch
from accelerator import runner
from accelerator.models import build, flux_step, spelled_out_attention, wan_blocks, wan_decode

import surgery
from surgery._device import accelerator_type


def rows(out):
    cells = [line.strip("| ").split(" | ") for line in out.splitlines() if line.startswith("|")]
    return [row for row in cells if row[0] not in ("model", "---")]


@pytest.mark.parametrize("name", runner.SECTIONS)
def test_each_section_passes(name, pool, capsys):
    section = runner.SECTIONS[name]
    code = runner.report(pool, "cpu", [section])
    out, err = capsys.readouterr()
    assert code == 0, err
    assert [row[-1] for row in rows(out)] == ["ok"] * len(section.cases)


def test_every_pass_is_compared():
    compared = {name for case in runner.SECTIONS["agreement"].cases for name in case.passes.split("+")}
    assert compared == {name for name in surgery.list_passes() if hasattr(surgery.passes, name)}


def test_a_wrong_result_fails_its_row_and_hides_no_other(pool, capsys):
    def differs_from_its_copy(full_size):
        workload = spelled_out_attention(full_size)
        workload.model.register_forward_hook(lambda model, _, out: out + len(surgery.report(model).passes))
        return workload

    cases = [
        runner.Case(b, "fuse_attention", 1, torch.float32)
        for b in (differs_from_its_copy, spelled_out_attention)
    ]
    with mock.patch.dict(runner.NAMES, {differs_from_its_copy: "wrong"}):
        assert runner.report(pool, "cpu", [runner.SECTIONS["agreement"]._replace(cases=cases)]) == 1
    out, err = capsys.readouterr()
    assert [row[-1] for row in rows(out)] == ["**FAILED**", "ok"] and "1 failed" in out and "MISMATCH" in err


@pytest.mark.parametrize(
    ("builder", "weights", "shape"),
    [
        (wan_decode, 0.127e9, (1, 16, 21, 90, 160)),
        (flux_step, 11.9e9, (1, 4096, 64)),
        (wan_blocks, 1.64e9, (1, 16, 21, 90, 160)),
    ],
)
def test_the_production_models_have_their_real_sizes(builder, weights, shape):
    workload = build(builder, torch.device("meta"), torch.bfloat16, full_size=True)
    assert sum(p.numel() for p in workload.model.parameters()) == pytest.approx(weights, rel=0.01)
    assert next(iter(workload.inputs.values())).shape == shape


@pytest.mark.skipif(accelerator_type() != "cpu", reason="an accelerator is present")
def test_without_an_accelerator_it_says_so(capsys):
    with pytest.raises(SystemExit, match="2"):
        runner.main("", [])
    assert "finds no GPU or NPU" in capsys.readouterr().err
