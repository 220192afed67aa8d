"""At exit 0, each key and each file of the source is in the output, or in a line of the plan."""

import json
import re

import pytest
from harness import report, run, run_allowing
from steps import SOUND

WRITERS = {
    "reshard": ["reshard", "SRC", "OUT", "--world-size", 5],
    "dcp": ["convert", "SRC", "OUT", "--to", "dcp"],
    "torch": ["convert", "SRC", "OUT", "--to", "torch"],
    "safetensors": ["convert", "SRC", "OUT", "--to", "safetensors"],
    "hf": ["convert", "SRC", "OUT", "--to", "hf"],
    "average": ["average", "SRC", "SRC", "-o", "OUT"],
}
PIECES = "model-parallel pieces"
# The fixtures that a default reshard refuses, each with its reason.
NOT_RESHARDED = {
    "megatron-legacy": PIECES,
    "zero-pipeline": PIECES,
    "zero/stage2-muon": "Muon's momentum is not partitioned",
    "ecosystem/verl-fsdp1-shardedtensor-w4": "pass --flat-params",
    "ranks/verl-fsdp1-hybrid": "pass --flat-params",
    "ranks/own-names-tp": "give the size of each axis with --mesh",
    "ranks/torch-2.1-dtensor": "give the size of each axis with --mesh",
    "ranks/torch-checkpointing-tp": "give the size of each axis with --mesh",
    "ranks/torch-checkpointing-safetensors": "safetensors layout, which is only read",
}
# What else a writer may refuse: a value that its format or its sum has no place for.
CANNOT_HOLD = re.compile(f"{PIECES}|safetensors cannot hold|means nothing without its scales")


def values_by_part(path):
    """The digest of each key. A dict that is one object here may be several keys elsewhere."""
    return {
        part["name"]: {
            one["key"] + item["key"]: item.get("sha256")
            for one in part["tensors"] + part["objects"]
            for item in one.get("items") or [one | {"key": ""}]
        }
        for part in report("inspect", path, "--digest")["parts"]
    }


def files_of(step):
    if step.is_file():
        return {step.name: step}
    return {str(file.relative_to(step)): file for file in step.rglob("*") if file.is_file()}


def check_files(step, out, written):
    """Returns the files that the plan says are left out."""
    actions = {line["file"]: line for line in written["actions"] if line["action"] != "create"}
    contents = {file.read_bytes() for file in files_of(out).values()}
    for name, file in files_of(step).items():
        assert actions[name]["reason"], name
        assert actions[name]["action"] != "copy" or file.read_bytes() in contents, name
    return {name for name, line in actions.items() if line["action"] == "leave_out"}


def check_keys(source, out, written, left_out):
    kept = {pair for part in values_by_part(out).values() for pair in part.items()}
    named = {key for line in written["key_actions"] for key in line["keys"]}
    # These hold NaNs, whose bits a mean does not keep.
    named |= {"special.bfloat16"} if out.name == "average" else set()
    beneath = tuple(f"{key}." for key in named)
    for name, values in source.items():
        if any(file == name or file.startswith(f"{name}/") for file in left_out):
            continue
        unkept = [key for key, _ in values.items() - kept if key not in named]
        assert [key for key in unkept if not key.startswith(beneath)] == [], name


@pytest.mark.parametrize("name", SOUND)
def test_every_key_and_file_is_accounted_for(tmp_path, name):
    source = values_by_part(SOUND[name])
    step = SOUND[name].parent / report("validate", SOUND[name], "--quick")["step"]
    for writer, template in WRITERS.items():
        out = tmp_path / writer
        words = [{"SRC": SOUND[name], "OUT": out}.get(word, word) for word in template]
        done = run(*words, "--json", status=(0, 2))
        if writer == "reshard":
            assert (done.returncode == 2) == (name in NOT_RESHARDED), done.stderr
            assert NOT_RESHARDED.get(name, "") in done.stderr
        elif done.returncode == 2 and "--allow" in done.stderr:
            done = run_allowing(*words, "--json")
        elif done.returncode == 2:
            # An average keeps its source's format, as a reshard does.
            assert CANNOT_HOLD.search(done.stderr) or NOT_RESHARDED[name] in done.stderr
        if done.returncode == 2:
            assert not out.exists()
            continue
        written = json.loads(done.stdout)
        check_keys(source, out, written, check_files(step, out, written))
