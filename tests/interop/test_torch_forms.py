"""The forms that a torch.save file takes besides a plain zip of protocol 2. PyTorch is the judge."""

import argparse
import collections
import fractions
import io
import json
import zipfile

import checkpoints
import pytest
import torch
import torch_files
from harness import bytes_read, codes, complaints, digests, refusal, report, run

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.complex128, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
]


def save_pre_zip(value, path, **options):
    torch.save(value, path, _use_new_zipfile_serialization=False, **options)


def save_deflated(value, path):
    plain = io.BytesIO()
    torch.save(value, plain)
    torch_files.rezip(plain, path, comment=b"packed again")


SAVERS = {
    "pre-zip": save_pre_zip,
    "pre-zip-protocol-1": lambda value, path: save_pre_zip(value, path, pickle_protocol=1),
    "pre-zip-protocol-4": lambda value, path: save_pre_zip(value, path, pickle_protocol=4),
    "protocol-1": lambda value, path: torch.save(value, path, pickle_protocol=1),
    "deflated": save_deflated,
}


def load(path):
    return torch.load(path, weights_only=False)


def converted(path):
    run("convert", path, path.with_name("out.pt"), "--to", "torch")
    return load(path.with_name("out.pt"))


def varied_tensors():
    base = torch.arange(24.0)
    views = {"turned": base[:12].view(3, 4).t(), "tail": base[12:], "empty": torch.ones(0, 2)}
    return views | {str(dtype)[6:]: base.to(dtype).view(6, 4) for dtype in DTYPES}


@pytest.mark.parametrize("form", SAVERS)
def test_every_command_reads_it_as_it_reads_a_plain_zip(tmp_path, form):
    tensors = varied_tensors()
    state = tensors | {"pair": (torch.rand(3), 2**70), "flag": True}
    SAVERS[form](state, tmp_path / "in.pt")
    torch.save(load(tmp_path / "in.pt"), tmp_path / "plain.pt")

    run("validate", tmp_path / "in.pt", "--finite")
    assert digests(tmp_path / "in.pt") == digests(tmp_path / "plain.pt")
    run("diff", tmp_path / "in.pt", tmp_path / "plain.pt", "--values")
    run("reshard", tmp_path / "in.pt", tmp_path / "dcp", "--world-size", 2)
    resharded = checkpoints.load(tmp_path / "dcp")
    assert all(torch.equal(resharded[key], tensor) for key, tensor in tensors.items())
    torch.testing.assert_close(converted(tmp_path / "in.pt")["pair"][0], state["pair"][0])


@pytest.mark.parametrize("form", ["pre-zip", "deflated"])
def test_it_is_read_as_the_shards_of_a_hugging_face_folder(tmp_path, form):
    tensors = {"a": torch.rand(3), "b": torch.rand(2, 2)}
    files = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    (tmp_path / "hf").mkdir()
    for key, name in files.items():
        SAVERS[form]({key: tensors[key]}, tmp_path / "hf" / name)
    (tmp_path / "hf/pytorch_model.bin.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    torch.testing.assert_close(converted(tmp_path / "hf"), tensors)


@pytest.mark.parametrize("form", ["pre-zip", "deflated"])
def test_it_is_resharded_as_a_rank_file(tmp_path, form):
    state = {"w": torch.rand(4), "pair": (torch.rand(3),)}
    (tmp_path / "in").mkdir()
    SAVERS[form](state, tmp_path / "in/model_world_size_1_rank_0.pt")
    run("reshard", tmp_path / "in", tmp_path / "out", "--world-size", 2)
    torch.testing.assert_close(load(tmp_path / "out/model_world_size_2_rank_1.pt"), state)


def test_a_whole_module_in_the_pre_zip_format_survives(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    save_pre_zip({"model": module}, tmp_path / "in.pt")
    assert torch.equal(converted(tmp_path / "in.pt")["model"](torch.ones(2)), module(torch.ones(2)))


def test_python_2s_ordered_dict_and_storage_views_are_read(tmp_path):
    (tmp_path / "in.pt").write_bytes(torch_files.python_2_file())
    assert load(tmp_path / "in.pt")["b"].tolist() == [2, 3, 4]
    torch.testing.assert_close(converted(tmp_path / "in.pt"), load(tmp_path / "in.pt"))


def test_python_2s_strings_and_classic_instances_are_read(tmp_path):
    (tmp_path / "in.pt").write_bytes(torch_files.pre_zip_file(torch_files.PYTHON_2_VALUES, {}))
    wanted = {
        "it's\né": -(2**64),
        "inst": argparse.Namespace(lr=0.5),
        "obj": fractions.Fraction(1, 3),
    }
    assert converted(tmp_path / "in.pt") == load(tmp_path / "in.pt") == wanted


def test_a_pre_zip_file_that_is_cut_anywhere_is_truncated(tmp_path):
    save_pre_zip({"a": torch.ones(5), "b": torch.ones(3)}, tmp_path / "in.pt")
    whole = (tmp_path / "in.pt").read_bytes()
    for length in [*range(1, len(whole), 11), len(whole) - 1]:
        (tmp_path / "cut.pt").write_bytes(whole[:length])
        findings = report("validate", tmp_path / "cut.pt", status=1)["findings"]
        assert codes(findings) == {"truncated-file"}, length


def test_a_wrong_count_before_a_pre_zip_storage_is_damage(tmp_path):
    save_pre_zip({"a": torch.ones(5)}, tmp_path / "in.pt")
    data = bytearray((tmp_path / "in.pt").read_bytes())
    data[-28] = 4
    (tmp_path / "in.pt").write_bytes(data)
    assert "have 5 elements, but claims 4" in run("validate", tmp_path / "in.pt", status=1).stdout


def test_bytes_after_a_pre_zip_file_are_named(tmp_path):
    with (tmp_path / "in.pt").open("wb") as file:
        save_pre_zip({"a": torch.ones(5)}, file)
        file.write(b"more")
    [finding] = complaints(tmp_path / "in.pt")
    assert finding["code"] == "unread"
    assert "4 bytes" in finding["message"]


def test_a_large_deflated_member_is_read_in_any_order_within_little_memory(tmp_path):
    base = torch.randint(0, 100, (1000, 1000), dtype=torch.int32)
    state = {"late": base[900:], "turned": base.t(), "early": base[:10]}
    save_deflated(state, tmp_path / "in.pt")
    flags = ("--to", "torch", "--memory", "4MiB", "--threads", 3)
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", *flags)
    torch.testing.assert_close(load(tmp_path / "out.pt"), state)


@pytest.fixture(scope="module")
def large_deflated(tmp_path_factory):
    """One member that is a tensor, and one that many tensors view against their order."""
    path = tmp_path_factory.mktemp("deflated") / "in.pt"
    parts = reversed(torch.randn(16, 256, 512).unbind())
    state = {"w": torch.randn(2048, 1024)} | {f"part.{i}": part for i, part in enumerate(parts)}
    save_deflated(state, path)
    return path


@pytest.mark.parametrize(
    "words, passes",
    [
        ("convert {source} {out} --to safetensors", 1),
        ("convert {source} {out} --to dcp --world-size 3", 1),
        ("inspect {source} --stats", 1),
        ("average {source} {source} -o {out}", 2),
    ],
)
def test_many_threads_inflate_a_member_once(tmp_path, large_deflated, words, passes):
    words = words.format(source=large_deflated, out=tmp_path / "out").split()
    assert bytes_read(*words, "--threads", 16) < 1.1 * passes * large_deflated.stat().st_size


@pytest.mark.parametrize("key", ["w", "pair"])
def test_a_flipped_bit_anywhere_in_a_deflated_storage_is_damage(tmp_path, key):
    tensor = torch.arange(300) % 17
    save_deflated({key: tensor if key == "w" else (tensor,)}, tmp_path / "in.pt")
    with zipfile.ZipFile(tmp_path / "in.pt") as archive:
        member = archive.getinfo("archive/data/0")
    start = member.header_offset + 30 + len(member.filename)
    for offset in range(start, start + member.compress_size - 1, 9):
        data = bytearray((tmp_path / "in.pt").read_bytes())
        data[offset] ^= 4
        (tmp_path / "bad.pt").write_bytes(data)
        [finding] = report("validate", tmp_path / "bad.pt", "--deep", status=1)["findings"]
        assert finding["key"] == key
        assert finding["code"] in ("checksum", "bad-record")
        message = refusal("convert", tmp_path / "bad.pt", tmp_path / "o", "--to", "dcp", status=1)
        assert f"[{finding['code']}]" in message


class Settings(dict):
    pass


@pytest.mark.parametrize("protocol", [0, 1])
@pytest.mark.parametrize("is_zip", [True, False])
def test_values_in_the_oldest_pickle_protocols_survive(tmp_path, protocol, is_zip):
    shared = [[str(i)] for i in range(300)]
    values = {
        "numbers": (0, -1, 2**31, -(2**63), 2**63, -(2**71), 255 << 64, 1e-300, float("-inf")),
        "texts": ("", "a\\u0041\n\r\0", "é€😀\ud800", b"\xff\0"),
        "others": (None, True, False, (), {1}, argparse.Namespace(lr=0.1), shared, shared[-1]),
        "settings": Settings(a=1),
        "batch": collections.UserDict(b=2),
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save(values, tmp_path / "in.pt", **options)
    torch.save(values, tmp_path / "new.pt")
    found = converted(tmp_path / "in.pt")
    assert found == values
    assert found["others"][1] is True
    assert found["others"][-1] is found["others"][-2][-1]
    run("diff", tmp_path / "in.pt", tmp_path / "new.pt", "--metadata-only")


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_an_object_with_a_state_setter_keeps_its_state(tmp_path, protocol):
    for step in (7, 8):
        state = {"counter": torch_files.Counter(step)}
        torch.save(state, tmp_path / f"{step}.pt", pickle_protocol=protocol)
    assert converted(tmp_path / "7.pt")["counter"].step == 7
    run("diff", tmp_path / "7.pt", tmp_path / "8.pt", "--values", status=1)


def test_a_tensor_in_the_state_of_a_state_setter_is_kept(tmp_path):
    torch.save({"counter": torch_files.Counter(torch.arange(3))}, tmp_path / "in.pt")
    assert converted(tmp_path / "in.pt")["counter"].step.tolist() == [0, 1, 2]
