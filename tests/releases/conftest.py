import functools

import pytest

from tests.releases import trees


@pytest.fixture(scope="session")
def tree_of(tmp_path_factory):
    return functools.cache(lambda release: trees.unpack(release, tmp_path_factory.mktemp(release)))


@pytest.fixture(scope="session", params=trees.RELEASES)
def released(request, tree_of):
    return tree_of(request.param)


@pytest.fixture(scope="session")
def latest(tree_of):
    return tree_of(trees.RELEASES[-1])
