"""Running the programs under test."""

import hashlib
import json
import os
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
