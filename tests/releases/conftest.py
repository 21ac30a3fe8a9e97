import pytest

from tests.releases import trees


@pytest.fixture(scope="session", params=trees.RELEASES)
def released(request, tmp_path_factory):
    return trees.unpack(request.param, tmp_path_factory.mktemp(request.param))
