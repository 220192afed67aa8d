"""`validate --against` passes what the loader would load, and nothing else."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import report, run
from safetensors.torch import load_model, save_file, save_model
from torch.distributed.checkpoint import _version
from torch.distributed.checkpoint.api import CheckpointException


def missing_keys(checkpoint, reference):
    findings = report("validate", checkpoint, "--against", reference, status=1)["findings"]
    return {finding["key"] for finding in findings if finding["code"] == "missing-key"}


def training_state(**more):
    optimizer = {
        "state": {"w": {"m": torch.ones(2)}},
        "groups": [{"lr": 0.5, "betas": (0.9, 0.99)}],
    }
    return {"w": torch.ones(2), "optim": optimizer, "config": {"data": {"name": "tiny"}}} | more


def save_as_2_3(state, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_version, "_derived_version", "2_3")
        dcp.save(state, checkpoint_id=path)
    return path


def test_either_flattening_passes_against_the_other(tmp_path):
    old, new = save_as_2_3(training_state(), tmp_path / "old"), tmp_path / "new"
    dcp.save(training_state(), checkpoint_id=new)
    assert {item["key"] for item in report("inspect", old)["objects"]} == {"config", "optim.groups"}
    dcp.load(training_state(), checkpoint_id=old)
    run("validate", old, "--against", new)
    run("validate", new, "--against", old)


def test_the_old_flattening_does_not_excuse_a_missing_dict(tmp_path):
    old = save_as_2_3(training_state(), tmp_path / "old")
    dcp.save(training_state(scheduler={"step": 1}), checkpoint_id=tmp_path / "new")
    with pytest.raises(CheckpointException, match="Missing key.*scheduler"):
        dcp.load(training_state(scheduler={"step": 1}), checkpoint_id=old)
    assert missing_keys(old, tmp_path / "new") == {"scheduler"}


def test_a_key_inside_an_old_references_dict_can_be_missing(tmp_path):
    old = save_as_2_3(training_state(config={"seed": 1, "name": "a"}), tmp_path / "old")
    dcp.save(training_state(config={"seed": 1}), checkpoint_id=tmp_path / "new")
    assert missing_keys(tmp_path / "new", old) == {"config.name"}


def two_layers(tied):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_safetensors_needs_just_one_name_of_a_tied_weight(tmp_path):
    save_model(two_layers(tied=True), tmp_path / "a.safetensors")
    load_model(two_layers(tied=True), tmp_path / "a.safetensors")
    for name, tied in (("tied.pt", True), ("untied.pt", False)):
        torch.save(two_layers(tied).state_dict(), tmp_path / name)
    run("validate", tmp_path / "a.safetensors", "--against", tmp_path / "tied.pt")
    assert missing_keys(tmp_path / "a.safetensors", tmp_path / "untied.pt") == {"1.weight"}


def test_a_tied_weight_under_none_of_its_names_is_missing(tmp_path):
    torch.save(two_layers(tied=True).state_dict(), tmp_path / "tied.pt")
    save_file({"1.bias": torch.ones(4)}, tmp_path / "a.safetensors")
    assert missing_keys(tmp_path / "a.safetensors", tmp_path / "tied.pt") == {
        "0.weight",
        "1.weight",
    }


def test_a_torch_file_needs_every_name_of_a_tied_weight(tmp_path):
    state = two_layers(tied=True).state_dict()
    torch.save(state, tmp_path / "tied.pt")
    del state["1.weight"]
    torch.save(state, tmp_path / "a.pt")
    with pytest.raises(RuntimeError, match="Missing key"):
        two_layers(tied=True).load_state_dict(state)
    assert missing_keys(tmp_path / "a.pt", tmp_path / "tied.pt") == {"1.weight"}


def test_two_halves_of_one_storage_are_not_tied(tmp_path):
    first, second = torch.ones(4).chunk(2)
    torch.save({"first": first, "second": second}, tmp_path / "halves.pt")
    save_file({"first": torch.ones(2)}, tmp_path / "a.safetensors")
    assert missing_keys(tmp_path / "a.safetensors", tmp_path / "halves.pt") == {"second"}
