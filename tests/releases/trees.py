"""The releases, each as a tree from git."""

import subprocess

import pytest
import torch

from tests.support import ROOT, child_environment

RELEASES = ["0849574", "f9ad0fb"]


def unpack(release, folder):
    if torch.__version__ < "2.13":
        pytest.skip(f"{release} needs torch 2.13")
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {release}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def python_of(tree):
    return {"cwd": tree, "env": child_environment(PYTHONPATH=str(tree)), "text": True}
