"""Keys and values cannot drive a terminal, or reorder the text on it."""

import json
import os
import subprocess

import pytest
import torch
from harness import BUILD, report, run

CONTROLS = "\x7f\x85\x9b\u061c\u200f\u202e\u2066"
TEXT = f"é{CONTROLS}z"


@pytest.fixture
def pair(tmp_path):
    for name, number in (("a.pt", 1.0), ("b.pt", float("nan"))):
        values = {"note": f"{TEXT}{number}", "pair": (TEXT, {TEXT: 1})}
        torch.save({TEXT: torch.full((2,), number)} | values, tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("form", [(), ("--json",)])
@pytest.mark.parametrize(
    ("words", "status"),
    [
        (("inspect", "a.pt", "-v"), 0),
        (("get", "a.pt", "note"), 0),
        (("get", "a.pt", "pair"), 0),
        (("get", "a.pt", f"é{CONTROLS}y"), 2),
        (("diff", "a.pt", "b.pt", "--values"), 1),
        (("validate", "b.pt", "--finite"), 1),
    ],
)
def test_controls_are_escaped_and_letters_are_not(pair, words, status, form):
    done = run(*words, *form, status=status, cwd=pair)
    shown = done.stdout + done.stderr
    assert "é" in shown
    assert not set(CONTROLS) & set(shown)


def test_escaped_json_has_the_same_value(pair):
    assert [tensor["key"] for tensor in report("inspect", pair / "a.pt")["tensors"]] == [TEXT]
    assert json.loads(run("get", pair / "a.pt", "note").stdout) == f"{TEXT}1.0"


def test_latest_escapes_its_path_for_a_terminal_and_not_for_a_script(tmp_path):
    step = tmp_path / f"{TEXT}-1.pt"
    torch.save({"w": torch.ones(2)}, step)
    assert run("latest", tmp_path).stdout == f"{step}\n"
    screen, terminal = os.openpty()
    subprocess.run([BUILD / "shardkit", "latest", tmp_path], stdout=terminal, check=True)
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "é" in shown and not set(CONTROLS) & set(shown)
