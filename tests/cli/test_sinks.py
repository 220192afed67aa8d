"""What holds for every target, a folder or a bucket, whichever of its requests goes wrong."""

import itertools
import signal
import subprocess
import time

import pytest
import s3
from harness import BUILD, SHARDKIT, fixture, run, snapshot

SOURCE = fixture("good/version_2_14")
JOBS = {
    "dcp": ["--to", "dcp", "--world-size", 2],
    "zstd": ["--to", "dcp", "--world-size", 1, "--compress", "zstd"],
    "torch": ["--to", "torch"],
}


class Place:
    """A new target. Its run() gives a job with a fault at one request, or None if it had fewer."""

    def __init__(self, flags):
        self.flags = *flags, "--include", "table", "--include", "step", "--threads", 1

    def start(self, env):
        command = [SHARDKIT, "convert", SOURCE, self.target, *self.flags]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        return subprocess.Popen(map(str, command), env=env, text=True, **pipes)


class Folder(Place):
    failure = "Input/output error"

    def __init__(self, flags, home, port, key):
        super().__init__(flags)
        home.mkdir()
        self.home, self.target, self.env = home, home / "out", {}

    def run(self, number, fault):
        mark = self.home.with_suffix(".hit")
        env = {"LD_PRELOAD": str(BUILD / "tests/libfailing-calls.so"), "FAULT_MARK": str(mark)}
        env |= {"FAULT_AT": str(number), "FAULT_SIGNAL": str(int(fault or 0))}
        job = self.start(env | {"ASAN_OPTIONS": "verify_asan_link_order=0:exitcode=86"})
        job.errors = job.communicate(timeout=60)[1]
        return job if mark.exists() else None

    def files(self):
        return snapshot(self.target)

    def leftovers(self, names):
        return [file.name for file in self.home.iterdir() if file != self.target]


class Bucket(Place):
    failure = "HTTP 400"

    def __init__(self, flags, home, port, key):
        super().__init__(flags)
        self.port, self.key, self.target = port, key, f"s3://runs/{key}"
        self.env = s3.environment(port)

    def run(self, number, fault):
        numbers = itertools.count()

        def decide(request):
            if next(numbers) != number:
                return None
            if not isinstance(fault, signal.Signals):
                return fault or s3.error(400, "Broken")
            job.send_signal(fault)
            if fault == signal.SIGKILL:
                return b""
            time.sleep(0.01)

        with s3.Proxy(self.port, decide) as proxy:
            job = self.start(s3.environment(proxy.port))
            job.errors = job.communicate(timeout=60)[1]
        return job if len(proxy.requests) > number else None

    def files(self):
        return s3.snapshot(self.port, self.key)

    def leftovers(self, names):
        everything = s3.keys(self.port, self.key.split("/")[0] + "/")
        leases = [name for name in everything if name.endswith(s3.LEASE)]
        return leases + s3.uploads(self.port, self.key, names)


def in_turn(kind, job, fault, tmp_path, port, key):
    """Yields a place, the job that met the fault there, and the files of a job that meets none."""
    whole = Folder(JOBS[job], tmp_path / "whole", port, key)
    assert whole.start({}).wait() == 0
    for number in itertools.count():
        place = kind(JOBS[job], tmp_path / str(number), port, f"{number}{key}")
        done = place.run(number, fault)
        if done is None:
            assert number > 5 and place.files() == whole.files()
            return
        yield place, done, whole.files()


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("fault", [None, signal.SIGTERM], ids=["failure", "signal"])
@pytest.mark.parametrize("kind", [Folder, Bucket])
def test_a_job_that_is_stopped_leaves_all_or_nothing(kind, job, fault, tmp_path, port, key):
    stopped = 0
    for place, done, whole in in_turn(kind, job, fault, tmp_path, port, key):
        if "error" not in done.errors:
            assert done.returncode in (0, -signal.SIGTERM) and place.files() == whole
            continue
        stopped += 1
        assert done.returncode == (-fault if fault else 2)
        assert ("interrupted" if fault else place.failure) in done.errors
        assert place.files() == {} and place.leftovers(whole) == []
    assert stopped > 3


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("kind", [Folder, Bucket])
def test_a_killed_job_looks_unfinished_and_the_next_clears_it(kind, job, tmp_path, port, key):
    for place, done, whole in in_turn(kind, job, signal.SIGKILL, tmp_path, port, key):
        assert done.returncode == -signal.SIGKILL
        verdict = run("validate", place.target, status=(0, 1, 2), env=place.env)
        if verdict.returncode == 0:
            assert place.files() == whole
            continue
        reason = verdict.stdout + verdict.stderr
        assert "no such file" in reason or "is unfinished" in reason
        assert place.start(place.env).wait() == 0
        assert place.files() == whole and place.leftovers(whole) == []


@pytest.mark.parametrize("job", ["dcp", "torch"])
@pytest.mark.parametrize(
    "fault", ["lose", s3.error(500, "InternalError")], ids=["reply lost", "server error"]
)
def test_a_passing_fault_of_a_server_changes_nothing(job, fault, tmp_path, port, key):
    for place, done, whole in in_turn(Bucket, job, fault, tmp_path, port, key):
        assert done.returncode == 0, done.errors
        assert place.files() == whole and place.leftovers(whole) == []
