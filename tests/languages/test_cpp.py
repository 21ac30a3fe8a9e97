import hashlib
import shutil
import subprocess

import pytest

from tests.languages.conftest import EXAMPLES, ROOT, TOOLS, require, require_programs, run

CPP = EXAMPLES / "cpp"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """The build is slow, so it is kept under a hash of what went into it."""
    require_programs("g++", "make", "pkg-config", "protoc", "grpc_cpp_plugin")
    versions = subprocess.run(["pkg-config", "--modversion", "grpc++", "protobuf"], capture_output=True)
    require(versions.returncode == 0, "libgrpc++-dev")
    sources = [CPP / "client.cc", CPP / "Makefile", *sorted(ROOT.glob("protos/**/*.proto"))]
    digest = hashlib.sha256(b"".join([versions.stdout, *(path.read_bytes() for path in sources)]))
    binary = TOOLS / f"cpp-client-{digest.hexdigest()[:16]}"
    if not binary.exists():
        build = tmp_path_factory.mktemp("cpp")
        run("make", f"BUILD={build}", cwd=CPP, timeout=800)
        TOOLS.mkdir(exist_ok=True)
        shutil.copy(build / "client", binary.with_suffix(".partial")).replace(binary)
    return binary


def test_the_client_calls_and_streams(client, tour):
    assert run(client, tour) == "scale: 1.5 3 4.5\ncountdown: 3 2 1\n"


def test_a_wrong_token_is_a_status(client, tour):
    assert run(client, tour, token="wrong", status=1) == "status 16: the token is wrong\n"
