"""A read that fails proves nothing: whichever one it is, there is no verdict and no choice."""

import itertools
import os
import random

import pytest
from harness import BUILD, run
from steps import REAL_STEPS, copy

TRIES = int(os.environ.get("SHARDKIT_FAILED_READS", 12))


def with_failed_read(number, mark, *words):
    """Nothing if the command makes fewer reads than that."""
    env = os.environ | {
        "LD_PRELOAD": str(BUILD / "tests/libfailing-calls.so"),
        "ASAN_OPTIONS": "verify_asan_link_order=0:exitcode=86",
        "FAULT_IN_READS": "1",
        "FAULT_AT": str(number),
        "FAULT_SIGNAL": "0",
        "FAULT_MARK": str(mark),
    }
    done = run(*words, "--threads", 1, status=(0, 1, 2), env=env)
    if not mark.exists():
        return None
    mark.rmdir()
    return done


@pytest.mark.parametrize("name", REAL_STEPS)
@pytest.mark.parametrize("command", ["validate", "latest", "diff"])
def test_a_failed_read_is_exit_2(tmp_path, command, name):
    steps = [copy(REAL_STEPS[name], tmp_path / f"run/step-{number}") for number in (1, 2)]
    paths = {"validate": steps[:1], "latest": [tmp_path / "run"], "diff": steps}[command]
    run(command, *paths)

    def attempt(number):
        return with_failed_read(number, tmp_path / "hit", command, *paths)

    enough = next(4**power for power in itertools.count(1) if not attempt(4**power))
    numbers = random.Random(name).sample(range(enough), enough)
    hits = filter(lambda hit: hit[1], ((number, attempt(number)) for number in numbers))
    tried = list(itertools.islice(hits, TRIES))
    assert any("cannot read" in done.stderr for _, done in tried)
    for number, done in tried:
        assert (done.returncode, "Input/output error" in done.stderr) == (2, True), number
