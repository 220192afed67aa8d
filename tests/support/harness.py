"""Running the programs under test."""

import hashlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SHARDKIT_BUILD", ROOT / "build/release"))
SHARDKIT = BUILD / "shardkit"
FIXTURES = ROOT / "tests/fixtures"
DEMO = FIXTURES / "demo/step-1000"
# Between them, these hold the common dtypes and each way in which a record lays out its numbers.
NUMERIC_CASES = [
    "good/dtypes_classic_2_14",
    "good/dtypes_float8_2_14",
    "good/strided_2_14",
    "good/conj_neg",
]
# A sanitizer exits with 1 unless it is told otherwise, and a test would take that for a verdict.
SANITIZER_OPTIONS = {"ASAN_OPTIONS": "exitcode=86", "UBSAN_OPTIONS": "exitcode=86"}
os.environ.update(SANITIZER_OPTIONS)


def run(*words, status=0, program=SHARDKIT, **options):
    command = [program, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    allowed = status if isinstance(status, tuple) else (status,)
    assert done.returncode in allowed, done.stdout[-2000:] + done.stderr[-2000:]
    return done


def report(*words, **options):
    return json.loads(run(*words, "--json", **options).stdout)


def refusal(*words, status=2, **options):
    """The reason that a command gives for a job it does not do. It must print no result."""
    done = run(*words, status=status, **options)
    assert done.stdout == ""
    return done.stderr


def losses(*words, **options):
    """The message of each loss for which a writer refuses, by its code."""
    found = {}
    for loss in report(*words, status=2, **options)["error"]["findings"]:
        found[loss["code"]] = found.get(loss["code"], "") + loss["message"] + "\n"
    return found


def allow_loss(code, text, out, *words):
    """Holds a writer to the contract of a loss, and leaves its output at `out`.

    It must refuse for just that loss, with `text` in the message and the flag at the end, and
    write nothing. With the flag it must write, and warn even under -q.
    """
    said = refusal(*words)
    assert f"error[{code}]" in said and text in said, said
    assert said.rstrip().endswith(f"add --allow {code}"), said
    assert not out.exists()
    assert not list(out.parent.glob(".*.shardkit-staging"))
    said = run(*words, "--allow", code, "-q").stderr
    assert f"warning[{code}]" in said and text in said, said
    assert out.exists()


def run_allowing(*words, **options):
    """For tests of bytes: accepts each loss that a refusal names. The writer must then succeed."""
    done = run(*words, status=(0, 2), **options)
    if done.returncode == 0:
        return done
    flags = re.search(r"add ((?: ?--allow [a-z-]+)+)$", done.stderr.rstrip())
    assert flags, done.stderr
    return run_allowing(*words, *flags[1].split(), **options)


def key_actions(document, action="leave_out"):
    """The reason for each key that a writer's or a plan's document gives this action."""
    lines = [line for line in document["key_actions"] if line["action"] == action]
    return {key: line["reason"] for line in lines for key in line["keys"]}


def run_script(name, *words):
    """Runs a framework's job from tests/support in a process of its own."""
    command = [sys.executable, "-W", "ignore", ROOT / "tests/support" / name, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr[-4000:]


def bytes_read(*words, **options):
    """By the kernel's count. A shell's counters include those of the children that it waited for."""
    script = f'{SHARDKIT} "$@" > /dev/null && grep rchar /proc/$$/io'
    return int(run("-c", script, "sh", *words, program="sh", **options).stdout.split()[1])


def single_spaced(text):
    """Lets a test compare a table's words without its column widths."""
    return " ".join(text.split())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def wait_for_copy(target):
    """Returns once a run has begun to build its output beside `target`."""
    staging = target.with_name(f".{target.name}.shardkit-staging")
    wait_for(lambda: any(staging.glob("run.*/output")))


def complaints(*words, status=0):
    """The errors and warnings of `validate`."""
    found = report("validate", *words, status=status)["findings"]
    return [finding for finding in found if finding["severity"] != "note"]


def codes(findings):
    return {finding["code"] for finding in findings}


def expected(case):
    """What PyTorch held when it wrote a fixture such as "good/zstd"."""
    return json.loads((FIXTURES / case / "expected.json").read_text())


def fixture(case):
    return FIXTURES / case / expected(case).get("path", "ckpt")


def cases(kind):
    return sorted(f"{kind}/{f.parent.name}" for f in (FIXTURES / kind).glob("*/expected.json"))


def sound_cases():
    return cases("good") + cases("ecosystem")


def expected_digests(case):
    return {key: facts["sha256"] for key, facts in expected(case)["tensors"].items()}


def snapshot(path):
    files = [path] if path.is_file() else [f for f in path.rglob("*") if f.is_file()]
    return {str(f.relative_to(path)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def digests(path, *flags, **options):
    tensors = report("inspect", path, "--digest", *flags, **options)["tensors"]
    return {tensor["key"]: tensor["sha256"] for tensor in tensors}
