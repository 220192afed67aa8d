"""On a network file system the results are the same, and the requests are few or side by side."""

import os
import shutil
import zipfile

import checkpoints
import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import cases, fixture, run, snapshot
from slow_storage import run_slowly

KINDS = ("good", "bad", "ecosystem", "ranks", "zero")
ANY_STATUS = (0, 1, 2)


@pytest.mark.parametrize("case", [case for kind in KINDS for case in cases(kind)])
def test_each_fixture_gives_what_it_gives_on_a_disk(case, tmp_path):
    source = fixture(case)
    for words in (["validate", "--quick"], ["validate"], ["inspect", "-v", "--digest"]):
        local = run(*words, source, "--json", status=ANY_STATUS)
        slow, requests = run_slowly("/", *words, source, "--json", status=local.returncode)
        assert slow.stdout == local.stdout and requests.count > 0
    reshard = ["reshard", source, "--world-size", 3]
    local = run(*reshard, tmp_path / "local", status=ANY_STATUS)
    run_slowly("/", *reshard, tmp_path / "slow", status=local.returncode)
    assert snapshot(tmp_path / "slow") == snapshot(tmp_path / "local")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Checkpoints that each take a thousand requests or more, if those are made naively."""
    folder = tmp_path_factory.mktemp("slow")
    torch.manual_seed(0)
    checkpoints.save({f"w{n}": torch.rand(256, 8) for n in range(4)}, folder / "thin", 256)
    dcp.save(
        {f"step{n}": torch.tensor(n) for n in range(1000)},
        checkpoint_id=folder / "scalars",
        no_dist=True,
    )
    checkpoints.save({"w": torch.rand(4096, 2048)}, folder / "matrix", 4)
    torch.save({f"w{n}": torch.rand(2000) for n in range(1000)}, folder / "one.pt")
    for step in range(1, 31):
        shutil.copytree(folder / "thin", folder / f"run/step-{step}", copy_function=os.link)
    step = folder / "trainer"
    checkpoints.save({"model.weight": torch.rand(8, 8)}, step / "model", 2)
    for rank in range(256):
        torch.save({"cpu": torch.get_rng_state()}, step / f"rng_state_{rank}.pth")
    return folder


@pytest.mark.parametrize(
    ("command", "most_in_a_row"),
    [
        ("inspect {folder}/thin", 100),
        ("inspect {folder}/scalars", 50),
        ("inspect {folder}/one.pt", 50),
        ("validate {folder}/one.pt", 100),
        ("validate {folder}/thin --quick", 250),
        ("validate {folder}/trainer", 400),
        ("latest {folder}/run --quick", 700),
        ("reshard {folder}/thin {out} --world-size 128", 700),
        ("reshard {folder}/trainer {out} --world-size 256", 700),
        ("reshard {folder}/scalars {out} --world-size 2", 250),
        ("inspect {folder}/scalars --digest", 100),
        ("diff {folder}/scalars {folder}/scalars", 200),
        ("get {folder}/matrix w --slice :,0:16 -o {out}", 150),
    ],
)
def test_requests_do_not_wait_for_each_other(command, most_in_a_row, folder, tmp_path):
    words = command.format(folder=folder, out=tmp_path / "out").split()
    _, requests = run_slowly("/", *words, microseconds=5000)
    assert 0 < requests.in_a_row <= most_in_a_row


@pytest.mark.parametrize("threads", [1, 5])
def test_threads_bounds_the_requests_in_flight(threads, folder, tmp_path):
    words = ["reshard", folder / "matrix", tmp_path / "out", "--world-size", 64]
    _, requests = run_slowly("/", *words, "--threads", threads, microseconds=500)
    assert requests.at_once <= threads and (requests.at_once > 1) == (threads > 1)


@pytest.mark.parametrize("memory", ["1MiB", "4MiB", "512MiB"])
@pytest.mark.parametrize("columns", [slice(0, 2048), slice(5, 21)])
def test_get_gives_the_bands_of_many_threads_in_order(columns, memory, folder, tmp_path):
    words = ["w", "--slice", f"3:4090,{columns.start}:{columns.stop}", "--memory", memory]
    run_slowly("/", "get", folder / "matrix", *words, "-o", tmp_path / "w.npy")
    wanted = checkpoints.load(folder / "matrix")["w"][3:4090, columns]
    assert numpy.array_equal(numpy.load(tmp_path / "w.npy"), wanted.numpy())


def test_a_lost_page_in_a_file_without_crcs_is_refused(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({f"w{n}": torch.rand(100_000) for n in range(4)}, tmp_path / "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile(tmp_path / "in.pt") as archive:
        header = archive.getinfo("in/data/2").header_offset
    with open(tmp_path / "in.pt", "r+b") as file:
        os.pwrite(file.fileno(), bytes(4096), header)
    words = ["convert", tmp_path / "in.pt", tmp_path / "out", "--to", "safetensors"]
    done, _ = run_slowly("/", *words, status=1)
    assert "zip header" in done.stderr and not (tmp_path / "out").exists()
