"""What ships beside the program: the installed package, man pages, completions and docs."""

import os
import pty
import re
import select
import shutil
import subprocess

import pytest
from harness import BUILD, DEMO, FIXTURES, ROOT, fixture, run, snapshot

COMMANDS = "inspect get validate latest list plan diff reshard convert average".split()
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def shell(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def test_the_example_builds_against_the_installed_package(tmp_path):
    shell("cmake", "--install", BUILD, "--prefix", tmp_path / "usr")
    shell(
        "cmake",
        "-GNinja",
        "-S",
        ROOT / "docs/example",
        "-B",
        tmp_path / "b",
        f"-DCMAKE_PREFIX_PATH={tmp_path}/usr",
    )
    shell("cmake", "--build", tmp_path / "b")
    assert shell(tmp_path / "b/example", DEMO, tmp_path / "out").endswith("0 differences\n")
    assert "shardkit" in shell(tmp_path / "usr/bin/shardkit", "--version")
    pages = {page.name for page in (tmp_path / "usr/share/man/man5").iterdir()}
    assert pages == {"shardkit-layout.5", "shardkit-mapping.5"}


def test_each_installed_header_compiles_by_itself(tmp_path):
    shell("cmake", "--install", BUILD, "--prefix", tmp_path)
    headers = sorted((tmp_path / "include/shardkit").iterdir())
    assert {header.name for header in headers} >= {"checkpoint.hpp", "reshard.hpp"}
    shell("c++", "-std=c++20", "-fsyntax-only", "-I", tmp_path / "include", *headers)


def test_man_pages_and_completions_are_current(tmp_path):
    for folder in ("man", "completions"):
        (tmp_path / folder).mkdir()
    shell(BUILD / "shardkit-reference", tmp_path)
    for folder in ("man", "completions"):
        assert snapshot(tmp_path / folder).items() <= snapshot(ROOT / folder).items(), (
            "run ./dev reference"
        )


@pytest.mark.skipif(not shutil.which("mandoc"), reason="needs mandoc, which conda-forge lacks")
def test_man_pages_are_clean():
    assert shell("mandoc", "-T", "lint", *(ROOT / "man").iterdir()) == ""


def complete(name, typed, work):
    """Types a line and a tab into the real shell, and returns the words that it then runs."""
    (work / "_shardkit").write_text((ROOT / "completions/shardkit.zsh").read_text())
    if name == "fish":
        script = f"source {ROOT}/completions/shardkit.fish; complete -C '{typed}'"
        return shell(
            "fish", "--no-config", "-c", script, cwd=work, env=os.environ | {"HOME": str(work)}
        ).split()[0]
    command, setup = {
        "bash": (["bash", "--norc", "-i"], f"source {ROOT}/completions/shardkit.bash"),
        "zsh": (["zsh", "-f", "-i"], f"fpath=({work} $fpath); autoload compinit; compinit -u -D"),
    }[name]
    keyboard, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    env = os.environ | {"HOME": str(work), "TERM": "xterm"}
    with subprocess.Popen(command, cwd=work, env=env, start_new_session=True, **streams) as process:
        keys = f'{setup}\nshardkit() {{ echo "$@" > typed; }}\n{typed}\t\nexit\n'
        os.write(keyboard, keys.encode())
        while process.poll() is None:
            if select.select([keyboard], [], [], 0.05)[0]:
                os.read(keyboard, 4096)
    os.close(keyboard)
    os.close(terminal)
    return (work / "typed").read_text().split()[-1]


@pytest.mark.parametrize("name", ["bash", "zsh", "fish"])
def test_completions_work_in_their_shell(tmp_path, name):
    (tmp_path / "layout.json").touch()
    for typed, word in [
        ("shardkit resh", "reshard"),
        ("shardkit validate x --metadata-o", "--metadata-only"),
        ("shardkit convert a b --to saf", "safetensors"),
        ("shardkit plan x --layout lay", "layout.json"),
        ("shardkit inspect lay", "layout.json"),
    ]:
        assert complete(name, typed, tmp_path) == word


@pytest.fixture
def run_line(tmp_path, models):
    """Runs a shell line where the files that the examples speak of exist."""
    for name in ("run/step-500", "run/step-1000", "copy"):
        shutil.copytree(DEMO, tmp_path / name)
    shutil.copy(ROOT / "docs/layouts/llama-hsdp.json", tmp_path / "hsdp.json")
    shutil.copytree(ROOT / "docs/layouts", tmp_path / "docs/layouts")
    shutil.copytree(fixture("ecosystem/verl-fsdp1-shardedtensor-w4"), tmp_path / "actor")
    shutil.copy(
        fixture("ecosystem/verl-fsdp1-shardedtensor-w4").parent / "flat_params.json", tmp_path
    )
    shutil.copytree(fixture("ranks/verl-fsdp2-flat"), tmp_path / "ranks")
    shutil.copytree(models / "megatron-qwen3/ckpt", tmp_path / "megatron-run")
    shutil.copytree(models / "megatron-qwen3/hf", tmp_path / "base")
    shutil.copytree(models / "megatron-qwen3/ckpt", tmp_path / "fine-tune")
    shutil.copytree(FIXTURES / "steps/trainer/ckpt/checkpoint-2", tmp_path / "checkpoint-2")
    env = os.environ | {"PATH": f"{BUILD}:{os.environ['PATH']}"}
    return lambda line: shell("bash", "-ec", line, cwd=tmp_path, env=env)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_defaults_and_examples_that_run(run_line, command):
    text = run(command, "--help").stdout
    assert "(default: auto)" in text
    examples = text.split("Examples:")[1].split("Exit status")[0]
    assert f"shardkit {command}" in examples
    run_line(examples)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_commands_run_and_their_links_lead_somewhere(run_line, page):
    """`sh` blocks must succeed, and `console` blocks print what they show, but for the time taken."""
    text = page.read_text()
    for kind, block in re.findall(r"^```(sh|console)\n(.*?)^```", text, re.S | re.M):
        if kind == "sh":
            run_line(block)
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
            assert re.sub(r"[\d.]+ s\n", "", run_line(command)) == re.sub(r"[\d.]+ s\n", "", shown)
    prose = re.sub(r"^```.*?^```", "", text, flags=re.S | re.M)
    for link in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / link).exists(), link
