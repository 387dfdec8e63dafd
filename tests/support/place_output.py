"""What the tests in the files named ``test_place_output.py`` share."""

from helpers import assert_same, rank


def assert_placed(actual, expected, on, world_size):
    if on == "sharded":
        assert_same(actual, expected.tensor_split(world_size, -1)[rank()])
    elif on == "first" and rank():
        assert actual.is_meta and actual.shape == expected.shape
    else:
        assert_same(actual, expected)
