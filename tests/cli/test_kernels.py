"""Each vector unit gives the same results, and a transposed source is read about once."""

import hashlib
import math
import os

import numpy as np
import pytest
import torch
from harness import bytes_read, digests, refusal, run, snapshot
from safetensors.torch import load_file, save_file


def test_every_vector_unit_gives_the_same_bits(tmp_path):
    torch.manual_seed(0)
    dtypes = torch.float64, torch.float32, torch.float16, torch.bfloat16
    for name in "ab":
        tensors = {str(dtype): (torch.randn(301, 77) * 100).to(dtype).t() for dtype in dtypes}
        tensors["odd"] = torch.tensor([math.nan, math.inf, -0.0, 1e-42, 65520.0, 1.00390625] * 50)
        torch.save(tensors, tmp_path / name)
    a, b = tmp_path / "a", tmp_path / "b"

    def results(unit):
        options = {"env": os.environ | {"SHARDKIT_VECTORS": unit}, "status": (0, 1)}
        reads = [("inspect", a, "--stats", "--digest"), ("validate", a, "--finite")]
        reads += [("diff", a, b, "--values"), ("diff", a, b, "--values", "--rtol", 2)]
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            cast = "--dtype", dtype, "--allow", "overflow"
            run("convert", a, tmp_path / unit / dtype, "--to", "torch", *cast, **options)
            run("average", a, b, a, "-o", tmp_path / unit / f"mean-{dtype}", *cast, **options)
        assert len(snapshot(tmp_path / unit)) == 8
        return [run(*words, "--json", **options).stdout for words in reads], snapshot(
            tmp_path / unit
        )

    assert results("baseline") == results("avx2") == results("avx512")
    assert "SHARDKIT_VECTORS is 'sse'" in refusal(
        "inspect", a, "--stats", env={"SHARDKIT_VECTORS": "sse"}
    )


@pytest.mark.parametrize(
    "stored, order",
    [
        ((2048, 4096), (1, 0)),
        ((2**19, 16), (1, 0)),
        ((16, 2**19), (1, 0)),
        ((8, 1000, 1100), (0, 2, 1)),
        ((200, 210, 220), (2, 0, 1)),
    ],
    ids=str,
)
def test_no_job_reads_a_transposed_tensor_twice(tmp_path, stored, order):
    tensor = torch.rand(stored).permute(order)
    turned, straight = tmp_path / "turned.pt", tmp_path / "straight"
    torch.save({"w": tensor}, turned)
    save_file({"w": tensor.contiguous()}, straight)
    run("convert", straight, tmp_path / "packed", "--to", "dcp", "--compress", "zstd")
    jobs = [
        (1, "inspect", turned, "--digest", "--threads", 16),
        (1, "inspect", turned, "--stats"),
        (1, "get", turned, "w", "-o", tmp_path / "w.npy"),
        (1, "convert", turned, tmp_path / "out", "--to", "safetensors"),
        (2, "diff", straight, turned, "--values"),
        (2, "diff", turned, tmp_path / "packed", "--values"),
        (2, "average", turned, straight, "-o", tmp_path / "mean"),
    ]
    for sources, *words in jobs:
        # Blocks of the transposed one may leave gaps of a page in the other, which are read through.
        most = 1.6 if words[0] == "diff" else 1.1
        assert bytes_read(*words) < most * sources * tensor.nbytes, words
    assert digests(turned)["w"] == hashlib.sha256(tensor.contiguous().numpy()).hexdigest()
    assert np.array_equal(np.load(tmp_path / "w.npy"), tensor)
    assert all(torch.equal(load_file(tmp_path / name)["w"], tensor) for name in ("out", "mean"))
