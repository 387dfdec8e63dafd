"""Which stage ``pipeline_parallel`` gives each block."""

import pytest

from surgery.pipeline.placement import place


def counts(sizes, stages, how, lighten_last=False):
    placed = place(sizes, stages, how, lighten_last)
    assert placed == sorted(placed)
    return [placed.count(stage) for stage in range(stages)]


def test_placement():
    for how in "count", "bytes", "balanced":
        assert counts([1] * 10, 4, how) == [2, 2, 3, 3]
        assert counts([1] * 7, 2, how) == [3, 4]
    assert counts([1] * 8, 4, "count", True) == [2, 2, 3, 1]
    assert counts([1] * 24, 4, "count", True) == [6, 7, 7, 4]
    assert counts([6, 1, 1, 1, 1, 1, 1], 2, "bytes") == [1, 6]
    assert counts([6, 1, 1, 1, 1, 1, 1], 2, "balanced") == [3, 4]
    assert counts([1] * 3, 2, [0, 0, 1]) == [2, 1]


@pytest.mark.parametrize(
    ("blocks", "how", "message"),
    [
        (1, "count", "1 blocks can't fill 2"),
        (3, [0, 1], "gives 2 stages, but the model has 3"),
        (3, [0, 1, 2], "names stage 2"),
        (3, [0, 1, 0], "must not go back"),
        (3, [1, 1, 1], "stage 0 without a block"),
    ],
)
def test_bad_placements(blocks, how, message):
    with pytest.raises(ValueError, match=message):
        place([1] * blocks, 2, how, False)
