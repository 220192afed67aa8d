"""How all commands treat pipes, standard output and keys that are unsafe to print."""

import os
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import checkpoints
import pytest
import torch
from harness import DEMO, SHARDKIT, digests, report, run, wait_for


@pytest.mark.parametrize(
    ("words", "start"),
    [
        (["get", DEMO, "model.output.weight", "-o"], b"\x93NUMPY"),
        (["plan", DEMO, "-o"], b'{"format"'),
        (["validate", DEMO, "--junit"], b"<?xml"),
    ],
    ids=["get", "plan", "validate"],
)
def test_a_pipe_or_standard_output_gets_just_what_a_file_would(tmp_path, words, start):
    run(*words, tmp_path / "file")
    wanted = (tmp_path / "file").read_bytes()
    assert wanted.startswith(start)

    with open(tmp_path / "redirected", "wb") as output:
        subprocess.run([SHARDKIT, *words, "/dev/stdout"], stdout=output, check=True)
    assert (tmp_path / "redirected").read_bytes() == wanted

    error = report(*words, "/dev/stdout", status=2)["error"]
    assert error["message"] == "--json and /dev/stdout cannot share standard output"

    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        run(*words, tmp_path / "pipe")
        assert (tmp_path / "pipe").is_fifo()
        assert pipe.read() == wanted


def inspect_into(output):
    command = [SHARDKIT, "inspect", DEMO]
    return subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)


def test_a_closed_pipe_ends_the_program_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = inspect_into(writer)
    os.close(writer)
    assert done.stderr == ""
    assert done.returncode == -signal.SIGPIPE


def test_a_full_device_is_an_error():
    with open("/dev/full", "w") as full:
        done = inspect_into(full)
    assert done.returncode == 2
    assert "No space left on device" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
def test_a_lost_report_says_that_the_output_is_in_place(tmp_path, flags):
    def reshard_into(output, target, *more):
        command = [SHARDKIT, "reshard", DEMO, target, "--world-size", "3", *flags, *more]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
        return done.returncode, f"the output is in place at {target}" in done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as closed:
        assert reshard_into(full, tmp_path / "a", "--dry-run") == (2, False)
        assert reshard_into(full, tmp_path / "a") == (2, True)
        assert reshard_into(closed, tmp_path / "b") == (-signal.SIGPIPE, True)
    assert digests(tmp_path / "a") == digests(tmp_path / "b") == digests(DEMO)


def stop_once_it_waits(*words):
    """Sends SIGTERM when the program catches that signal and sleeps. Returns its status."""
    process = subprocess.Popen([SHARDKIT, *map(str, words)], stderr=subprocess.DEVNULL)

    def is_waiting():
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        status = {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}
        catches_it = int(status["SigCgt"], 16) & (1 << (signal.SIGTERM - 1))
        return catches_it and status["State"].startswith("S")

    try:
        wait_for(is_waiting)
        process.terminate()
        return process.wait(timeout=20)
    finally:
        process.kill()


@pytest.mark.parametrize(
    "words",
    [
        ["get", DEMO, "model.output.weight", "-o"],
        ["plan", DEMO, "-o"],
        ["validate", DEMO, "--junit"],
    ],
    ids=["get", "plan", "validate"],
)
def test_sigterm_ends_a_wait_for_the_reader_of_a_pipe(tmp_path, words):
    os.mkfifo(tmp_path / "pipe")
    assert stop_once_it_waits(*words, tmp_path / "pipe") == -signal.SIGTERM


def test_sigterm_ends_a_wait_on_a_pipe_that_is_full_or_empty(tmp_path, large):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reshard = "reshard", DEMO, tmp_path / "out", "--layout", pipe
    assert stop_once_it_waits(*reshard) == -signal.SIGTERM
    with open(pipe, "r+b", buffering=0):
        assert stop_once_it_waits(*reshard) == -signal.SIGTERM
        assert stop_once_it_waits("get", large, "huge", "-o", pipe) == -signal.SIGTERM
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.fixture
def bad_key(tmp_path):
    """A checkpoint whose key holds markup, an escape character and a lone surrogate, which is no UTF-8."""
    return checkpoints.save({"<&\x1b \udcff": torch.ones(4)}, tmp_path / "in", 2)


def test_a_bad_key_breaks_neither_json_nor_the_terminal(bad_key):
    assert report("inspect", bad_key)["tensors"][0]["key"] == "<&\x1b \ufffd\ufffd\ufffd"
    assert r"<&\x1b \xed\xb3\xbf" in run("inspect", bad_key).stdout


def test_a_bad_key_does_not_break_a_junit_report(tmp_path, bad_key):
    (bad_key / "__1_0.distcp").unlink()
    done = run("validate", bad_key, "--junit", tmp_path / "report.xml", status=1)
    assert "error[missing-file] __1_0.distcp" in done.stdout
    failure = ElementTree.parse(tmp_path / "report.xml").find(".//failure")
    assert failure.get("type") == "missing-file"
