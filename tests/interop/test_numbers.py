"""PyTorch judges the numbers that shardkit computes: casts and statistics."""

import checkpoints
import pytest
import torch
from checkpoints import describe
from harness import NUMERIC_CASES, codes, fixture, report
from safetensors.torch import load_file


@pytest.mark.parametrize("target", ["float64", "float32", "float16", "bfloat16"])
def test_casts_round_as_pytorch_does(tmp_path, target):
    halves = torch.arange(-(2**15), 2**15).short()
    bits = torch.randint(-(2**31), 2**31, (300_000,), generator=torch.Generator().manual_seed(0))
    singles = torch.cat([bits, bits & ~0xFFF, bits & ~0x7FFF]).int().view(torch.float32)
    tensors = {
        "half": halves.view(torch.float16),
        "brain": halves.view(torch.bfloat16),
        "single": singles,
        "optim.double": singles.double() * (1 + 2**-30),
        "count": halves,
    }
    source = checkpoints.save(tensors, tmp_path / "in", 3)
    flags = "--dtype", target, "--allow", "overflow", "--allow", "narrowed-state"
    done = report("convert", source, tmp_path / "out", "--to", "safetensors", *flags)
    for key, found in load_file(tmp_path / "out").items():
        # PyTorch 2.14 goes from float64 to 16 bits through float32, and 2.16 no longer does.
        wide = tensors[key] if target == "float64" else tensors[key].float()
        wanted = halves if key == "count" else wide.to(getattr(torch, target))
        assert torch.equal(found.isnan(), wanted.isnan())
        assert describe(found[~found.isnan()]) == describe(wanted[~wanted.isnan()])
    if target == "float16":
        assert codes(done["warnings"]) == {"overflow", "underflow", "narrowed-state"}


def statistics(tensor):
    numbers = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
    finite = numbers[numbers.isfinite()]
    return {
        "min": finite.min().item(),
        "max": finite.max().item(),
        "mean": finite.mean().item(),
        "std": finite.std().item(),
        "nan": numbers.isnan().sum().item(),
        "inf": numbers.isinf().sum().item(),
        "zeros": (numbers == 0).sum().item(),
        "l2": finite.norm().item(),
    }


@pytest.mark.parametrize("case", NUMERIC_CASES)
def test_statistics_agree_with_pytorch(case):
    shown = report("inspect", fixture(case), "--stats")["tensors"]
    found = {tensor["key"]: tensor["stats"] for tensor in shown}
    tensors = checkpoints.load(fixture(case))
    assert found.keys() == tensors.keys()
    for key, tensor in tensors.items():
        assert found[key] == pytest.approx(statistics(tensor))
