"""validate --finite tells zeros that replaced trained values from those that a sound job has."""

import json

import checkpoints
import pytest
import torch
from harness import report
from mpi import finish, mpirun
from safetensors.torch import save_file

PAGE = 4096


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def zeros_in(path, *flags):
    findings = report("validate", path, "--finite", *flags)["findings"]
    return [finding for finding in findings if finding["code"] == "zeros"]


def model(dtype=torch.float32):
    shapes = {"embed_tokens": (32, 16), "lm_head": (32, 16)} | {
        f"layers.{layer}.{name}": shape
        for layer in range(3)
        for name, shape in [
            ("gate_proj", (24, 16)),
            ("down_proj", (16, 24)),
            ("q.lora_A", (4, 16)),
            ("q.lora_B", (16, 4)),
            ("experts.0.w1", (8, 16)),
            ("experts.0.w2", (16, 8)),
        ]
    }
    return {f"{key}.weight": (torch.rand(shape) + 1).to(dtype) for key, shape in shapes.items()}


def with_moments(tensors):
    return tensors | {f"optim.state.{key}.exp_avg": t.clone() for key, t in tensors.items()}


def zeroed(tensors, text, rows=...):
    """Multiplying leaves some zeros negative."""
    keys = [key for key in tensors if text in key]
    assert keys
    for key in keys:
        tensors[key][rows] = torch.randn(tensors[key][rows].shape) * 0
    return tensors


def overwrite(file, begin, end):
    content = bytearray(file.read_bytes())
    content[begin:end] = bytes(len(content[begin:end]))
    file.write_bytes(content)


@pytest.mark.parametrize(
    "text", ["layers.1.gate_proj", "embed_tokens", "layers.2.q.lora_A", "experts", "weight"]
)
def test_a_matrix_of_zeros_is_one_warning(tmp_path, text):
    checkpoints.save(zeroed(model(), text), tmp_path, 2)
    (finding,) = zeros_in(tmp_path)
    assert finding["severity"] == "warning"
    assert text in finding["key"]
    assert finding["message"].startswith("it is all zeros")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e4m3fn])
@pytest.mark.parametrize("dim", [0, 1])
def test_one_ranks_chunk_of_zeros_is_named(tmp_path, dtype, dim):
    tensors = model(torch.float32)
    key = "layers.1.down_proj.weight"
    tensors[key].chunk(4, dim)[3].mul_(-0.0)
    # This chunk has a value, though only in its last element.
    tensors[key].chunk(4, dim)[1].zero_()[-1, -1] = 1
    checkpoints.save({k: t.to(dtype) for k, t in tensors.items()}, tmp_path, 4, dim)
    (finding,) = zeros_in(tmp_path)
    assert (finding["key"], finding["file"]) == (key, "__3_0.distcp")
    assert finding["message"].endswith("of rank 3 is all zeros, while others have values")


def test_a_rank_without_optimizer_state_is_named(tmp_path):
    tensors = with_moments(model())
    for key in (key for key in tensors if key.startswith("optim")):
        tensors[key].chunk(4)[2].zero_()
    checkpoints.save(tensors, tmp_path, 4)
    (finding,) = zeros_in(tmp_path)
    assert finding["file"] == "__2_0.distcp"
    assert "19 more keys" in finding["message"]


SOUND = {
    "a padded vocabulary": lambda t: zeroed(
        zeroed(t, "embed", slice(14, None)), "lm_head", slice(14, None)
    ),
    "a new adapter": lambda t: zeroed(zeroed(t, "lora_B"), "lora_A.weight.exp_avg"),
    "an adapter in an unused layer": lambda t: zeroed(t, "layers.2.q.lora_B"),
    "a projection that starts at zero in every layer": lambda t: zeroed(t, "down_proj"),
    "a numbered module that does so": lambda t: t
    | {f"blocks.{n}.mlp.{k}.weight": torch.rand(8, 8) * (k == 0) for n in (0, 1) for k in (0, 2)},
    "unused experts": lambda t: zeroed(t, "state.layers.1.experts"),
    "unused rows": lambda t: zeroed(t, "state.embed_tokens", slice(0, 24)),
    "a new optimizer": lambda t: zeroed(t, "exp_avg"),
    "heads, gates, buffers and vectors": lambda t: t
    | {
        "score.weight": torch.zeros(4, 16),
        "moe.gate.weight": torch.zeros(4, 16),
        "queue": torch.zeros(8, 8),
        "cls_token": torch.zeros(1, 1, 16),
        "layers.0.q.bias": torch.zeros(16),
        "counts.weight": torch.zeros(8, 8, dtype=torch.int64),
        "_flat_param": torch.cat([torch.rand(5), torch.zeros(11)]),
    },
}


@pytest.mark.parametrize("case", SOUND)
def test_zeros_of_a_sound_job_are_silent(tmp_path, case):
    checkpoints.save(SOUND[case](with_moments(model())), tmp_path, 4)
    assert zeros_in(tmp_path) == []


def large_file(folder, columns):
    tensors = {name: torch.randn(2**20 // columns, columns) for name in "ab"}
    save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors"


@pytest.mark.parametrize("columns", [2, 100, 4096])
@pytest.mark.parametrize("first_page, pages", [(3, 1), (250, 300), (1020, 10)])
def test_lost_pages_are_found_where_there_is_no_crc(tmp_path, columns, first_page, pages):
    file = large_file(tmp_path, columns)
    assert zeros_in(file) == []
    begin, end = first_page * PAGE, (first_page + pages) * PAGE
    overwrite(file, begin, end)
    (finding,) = zeros_in(file)
    assert finding["key"] == "a"
    assert finding["message"].startswith(f"bytes {begin} to ")


@pytest.mark.parametrize("last, length", [("lm_head.weight", 300), ("v_proj.weight", 256)])
def test_a_tail_of_zeros_is_found_within_the_last_tensor(tmp_path, last, length):
    save_file(model() | {last: torch.randn(32, 16)}, tmp_path / "model.safetensors")
    overwrite(tmp_path / "model.safetensors", -length, None)
    (finding,) = zeros_in(tmp_path)
    assert finding["key"] == last
    assert "a copy cut short" in finding["message"]


@pytest.mark.parametrize("padding", [0, 8, 2040])
def test_a_models_own_runs_of_zeros_are_no_lost_pages(tmp_path, padding):
    table = torch.randn(600, 1024)
    table[0] = table[7:9] = table[500:] = 0
    tensors = {
        "embed_tokens.weight": table,
        "identity.weight": torch.eye(1025),
        "triangle.weight": torch.ones(1100, 1100).triu(),
        "sparse.weight": torch.randn(512, 512) * (torch.rand(512, 512) < 0.002),
        "unused_rows.weight": torch.randn(4000, 128) * (torch.rand(4000, 1) < 0.1),
        "wte.weight": table.clone(),
    }
    file = tmp_path / "model.safetensors"
    save_file(tensors, file, {"padding": ""})
    # With no padding, the data starts at a page, so that rows and pages agree.
    header_bytes = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    save_file(tensors, file, {"padding": " " * (PAGE - header_bytes + padding)})
    assert zeros_in(file) == []


def test_any_threads_and_ranks_give_the_same_finding(tmp_path):
    file = large_file(tmp_path, 100)
    overwrite(file, 200 * PAGE, 900 * PAGE)
    tensors = {"w": torch.rand(4000, 512)}
    tensors["w"][:, 128:256] = 0
    tensors["w"][:-1, 256:384] = 0
    checkpoints.save(tensors, tmp_path / "sharded", 4, 1)
    alone = zeros_in(tmp_path, "--threads", 1)
    assert [finding["file"] for finding in alone] == ["model.safetensors", "sharded/__1_0.distcp"]
    assert f"bytes {200 * PAGE} to {900 * PAGE} " in alone[0]["message"]
    assert zeros_in(tmp_path, "--threads", 5, "--memory", "16MiB") == alone
    printed = finish(mpirun(3, "validate", tmp_path, "--finite", "--json"))
    assert [f for f in json.loads(printed)["findings"] if f["code"] == "zeros"] == alone
