"""A quick share of the random programs. `python -m tests.autograd.programs` runs thousands."""

from tests.autograd import programs
from tests.support import both_lanes


@both_lanes
def test_gradients_equal_those_of_one_process(plain_workers, lane):
    first = 1000 * (lane == "grpc")
    programs.check_all(plain_workers, range(first, first + 20))
