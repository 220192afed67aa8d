"""Running the program with a folder that answers as a network file system does."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import BUILD, run


class Requests(NamedTuple):
    count: int
    in_a_row: int
    at_once: int


def run_slowly(folder, *words, microseconds=0, **options):
    """The finished process, and the requests that it made beneath `folder`."""
    with tempfile.NamedTemporaryFile() as counts:
        env = {
            "LD_PRELOAD": str(BUILD / "tests/libslow-calls.so"),
            "ASAN_OPTIONS": "verify_asan_link_order=0:exitcode=86",
            "SLOW_FOLDER": str(folder),
            "SLOW_MICROSECONDS": str(microseconds),
            "SLOW_COUNTS": counts.name,
        }
        done = run(*words, env=os.environ | env, **options)
        return done, Requests(*map(int, Path(counts.name).read_text().split()))
