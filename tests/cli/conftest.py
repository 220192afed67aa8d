"""Fixtures that several files share."""

import uuid

import checkpoints
import model_cases
import pytest
import s3
import torch
from harness import DEMO, run


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """A checkpoint that takes long enough to copy for a test to interrupt it."""
    tensors = {"huge": torch.rand(6000, 4000), "small": torch.rand(5, 3)}
    return checkpoints.save(tensors, tmp_path_factory.mktemp("large") / "in", 2)


@pytest.fixture
def demo_plan(tmp_path):
    """A plan file that takes the demo checkpoint from four ranks to three."""
    run("plan", DEMO, "--world-size", 3, "-o", tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with each of model_cases.CASES, which a test must leave as it is."""
    return model_cases.unpack(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def optimizers(tmp_path_factory):
    """A folder with each of optimizer_cases.CASES, which a test must leave as it is."""
    return model_cases.unpack(tmp_path_factory.mktemp("optimizers"), "optimizer")


@pytest.fixture(scope="session")
def port(tmp_path_factory):
    """Of an S3 server that has the bucket "runs"."""
    with s3.server(tmp_path_factory.mktemp("server")) as listening:
        yield listening


@pytest.fixture
def key():
    """One that nothing on that server starts with."""
    return f"{uuid.uuid4().hex}/a step+é"
