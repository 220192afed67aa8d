"""What a checkpoint's own library refuses is damage, and what it loads is not."""

import json
import pickle
import random
import shutil
import zipfile
from functools import partial

import flips
import pytest
import torch
from harness import codes, refusal, report, run
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.distributed.checkpoint import metadata as md

FLIPS_EACH = 60


def findings(path, status):
    found = report("validate", path, status=status)["findings"]
    return [finding for finding in found if finding["severity"] != "note"]


def assert_damaged(subject, reason):
    assert isinstance(subject.outcome(), str), "its library loads it"
    assert reason in findings(subject.path, status=1)[0]["message"]


def replace(file, old, new):
    content = file.read_bytes()
    assert old in content
    file.write_bytes(content.replace(old, new))


@pytest.mark.parametrize(
    ("make", "data_bytes"),
    [
        (flips.dcp_index, 0),
        (partial(flips.dcp_index, protocol=2), 0),
        (flips.dcp_records, 0),
        (flips.torch_file, 0),
        (partial(flips.torch_file, method=zipfile.ZIP_DEFLATED), 0),
        pytest.param(flips.safetensors_index, 0, marks=pytest.mark.slow),
        pytest.param(flips.safetensors_shard, 32, marks=pytest.mark.slow),
    ],
)
def test_a_flipped_bit_is_named_or_changes_no_value(tmp_path, make, data_bytes):
    """`data_bytes` at the file's end have no checksum."""
    subject = make(tmp_path)
    sound = subject.outcome()
    assert isinstance(sound, dict) and not findings(subject.path, status=0)
    bit_count = 8 * (subject.file.stat().st_size - data_bytes)
    for bit in subject.flip(random.Random(1).sample(range(bit_count), FLIPS_EACH)):
        if run("validate", subject.path, status=(0, 1)).returncode == 0:
            assert subject.outcome() == sound, f"bit {bit}"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b"ChunkStorageMetadata", b"ChunkSvorageMetadata", "with a damaged byte"),
        (b"checkpoint.filesystem", b"checkpoint.filesystel", "with a damaged byte"),
        (b"torch.strided", b"uorch.strided", "with a damaged byte"),
        (b"float32", b"float33", "with a damaged byte"),
        (b"PosixPath", b"PosixPati", "with a damaged byte"),
        (b"K\x00\x85\x94R\x94\x89", b"K\x04\x85\x94R\x94\x89", "Python cannot make"),
        (b"save_id", b"save_i\xe4", "not UTF-8"),
        (b"h\x00\x8c\x15Tensor", b"h\x01\x8c\x15Tensor", "no module that has it"),
        (b"model.weight", b"model.weighu", "also spells this key 'model.weight'"),
    ],
)
def test_an_index_that_pytorch_refuses_is_damaged(tmp_path, old, new, reason):
    subject = flips.dcp_index(tmp_path)
    replace(subject.file, old, new)
    assert_damaged(subject, reason)


def test_each_frame_of_a_long_index_is_checked(tmp_path):
    subject = flips.dcp_index(tmp_path)
    index = pickle.loads(subject.file.read_bytes())
    # Python writes long bytes outside any frame.
    index.extra = [[f"{n:100}" for n in range(1000)], bytes(100_000), "\ud800é"]
    sound = pickle.dumps(index, 4)
    subject.file.write_bytes(sound)
    assert not findings(tmp_path, status=0)
    second = 11 + int.from_bytes(sound[3:11], "little")
    for frame in (2, second):
        assert sound[frame : frame + 1] == pickle.FRAME
        length = int.from_bytes(sound[frame + 1 : frame + 9], "little")
        shorter = (length - 20).to_bytes(8, "little")
        subject.file.write_bytes(sound[: frame + 1] + shorter + sound[frame + 9 :])
        assert "frame" in findings(tmp_path, status=1)[0]["message"]


class ChunkStorageMetadata(md.ChunkStorageMetadata):
    """A fork's class under PyTorch's name."""


def test_classes_that_pytorch_does_not_have_are_no_damage(tmp_path):
    subject = flips.dcp_index(tmp_path)
    sound = subject.outcome()
    index = pickle.loads(subject.file.read_bytes())
    entry = index.state_dict_metadata["model.weight"]
    entry.chunks = [ChunkStorageMetadata(chunk.offsets, chunk.sizes) for chunk in entry.chunks]
    subject.file.write_bytes(pickle.dumps(index))
    assert subject.outcome() == sound and not findings(tmp_path, status=0)
    replace(subject.file, b"\x0bStorageMeta", b"\x0bSaveDetails")
    assert codes(findings(tmp_path, status=0)) == {"newer-version"}
    replace(subject.file, b"float32", b"float_e")
    assert "dtype torch.float_e is not supported" in refusal("validate", tmp_path)


@pytest.mark.parametrize(
    ("record", "offset", "mask", "reason"),
    [
        (b"PK\1\2", 8, 1, "encrypted"),
        (b"PK\1\2", 10, 8, "two compression methods"),
        (b"PK\1\2", 34, 2, "another disk"),
        (b"PK\1\2", 46, 1, "not in the one folder"),
        (b"PK\6\6", 4, 4, "zip64 end record is garbled"),
        (b"PK\6\6", 16, 1, "several disks"),
        (b"PK\6\6", 24, 1, "several disks"),
        (b"PK\6\7", 16, 2, "several disks"),
    ],
)
def test_a_zip_that_pytorch_refuses_is_damaged(tmp_path, record, offset, mask, reason):
    subject = flips.torch_file(tmp_path)
    content = bytearray(subject.file.read_bytes())
    content[content.index(record) + offset] ^= mask
    subject.file.write_bytes(content)
    assert_damaged(subject, reason)


def test_a_zip_with_entries_for_its_folders_is_sound(tmp_path):
    subject = flips.torch_file(tmp_path)
    sound = subject.outcome()
    shutil.unpack_archive(subject.file, tmp_path / "unpacked", "zip")
    packed = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "unpacked", "model")
    shutil.move(packed, subject.file)
    assert subject.outcome() == sound and not findings(subject.path, status=0)


def write_header(file, header):
    file.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


FIELDS = b'"dtype":"U8","shape":[4],"data_offsets":[0,4]'
TENSOR = b'"w":{%s}' % FIELDS
HEADERS = [
    b" {%s}\n\t " % TENSOR,
    b"{%s}\0" % TENSOR,
    b"\xef\xbb\xbf{%s}" % TENSOR,
    b"{/* a */%s}" % TENSOR,
    b"{%s} // a" % TENSOR,
    b"{%s,}" % TENSOR,
    b"{%s,%s}" % (TENSOR, TENSOR),
    b"{%s}" % TENSOR.replace(b"[4]", b"[4.0]"),
    b"{%s}" % TENSOR.replace(b"[0,", b"[-0,"),
    b"{%s}" % TENSOR.replace(b"U8", b"u8"),
    *(
        b'{"w":{%s,%s}}' % (FIELDS, more)
        for more in (
            b'"x":1,"x":{"a":1,"a":2}',
            b'"x":NaN',
            b'"x":1e999',
            b'"x":[/**/]',
            b'"x":"\\ud800"',
            b'"x":' + b"[" * 125 + b"]" * 125,
            b'"x":' + b"[" * 126 + b"]" * 126,
            b'"dtype":"U8"',
        )
    ),
    *(
        b'{"__metadata__":%s,%s}' % (metadata, TENSOR)
        for metadata in (b"null", b"[]", b'{"a":1}', b'{"a":"1","a":"2"}', b'{},"__metadata__":{}')
    ),
]


@pytest.mark.parametrize("header", HEADERS, ids=range(len(HEADERS)))
def test_a_header_is_damaged_just_if_safetensors_refuses_it(tmp_path, header):
    file = tmp_path / "in.safetensors"
    write_header(file, header)
    try:
        load_file(file)
    except SafetensorError:
        assert codes(findings(file, status=1)) == {"bad-metadata"}
    else:
        assert not findings(file, status=0)


@pytest.mark.parametrize("dtype", ['""', "null", '"G32"', '"F33"', '"float32"'])
def test_an_entry_with_no_real_dtype_can_be_left_out(tmp_path, dtype):
    file = tmp_path / "in.safetensors"
    broken = b'"tied":{"dtype":%s,"shape":[],"data_offsets":[0,0]}' % dtype.encode()
    write_header(file, b"{%s,%s}" % (TENSOR, broken))
    assert [(f["code"], f["key"]) for f in findings(file, status=1)] == [("bad-metadata", "tied")]
    convert = ("convert", file, tmp_path / "out", "--to", "safetensors")
    assert "no dtype" in refusal(*convert, status=1)
    run(*convert, "--exclude", "tied")
    assert load_file(tmp_path / "out").keys() == {"w"}


@pytest.mark.parametrize("dtype", ["F6_E2M3", "I4", "C128", "F8_E5M3"])
def test_a_dtype_that_a_newer_safetensors_may_have_is_no_damage(tmp_path, dtype):
    write_header(tmp_path / "in.safetensors", b"{%s}" % TENSOR.replace(b"U8", dtype.encode()))
    assert f"'{dtype}' is not supported" in refusal("validate", tmp_path / "in.safetensors")


@pytest.mark.slow
def test_an_index_of_weights_is_read_as_transformers_reads_it(tmp_path):
    subject = flips.safetensors_index(tmp_path)
    sound = subject.outcome()
    replace(subject.file, b": 64", b": NaN")
    assert subject.outcome() == sound and not findings(tmp_path, status=0)
    replace(subject.file, b'"metadata"', b'"notes"')
    assert "KeyError" in subject.outcome()
    assert 'no "metadata"' in findings(tmp_path, status=0)[0]["message"]
    replace(subject.file, b'"notes"', b'/**/"metadata"')
    assert_damaged(subject, "not valid JSON")


def test_an_index_may_list_the_parameters_of_an_optimizer(tmp_path):
    """ColossalAI writes this. A parameter that never had a gradient has an empty state."""
    files = {str(n): f"pytorch_optim-{n + 1:05}.bin" for n in range(2)}
    index = {"metadata": {"param_groups": "pytorch_optim_group.bin"}, "weight_map": files}
    (tmp_path / "pytorch_optim.bin.index.json").write_text(json.dumps(index))
    torch.save([{"lr": 0.1, "params": [0, 1]}], tmp_path / "pytorch_optim_group.bin")
    torch.save({0: {"exp_avg": torch.rand(4)}}, tmp_path / files["0"])
    torch.save({1: {}}, tmp_path / files["1"])
    assert not findings(tmp_path, status=0)
    torch.save({2: {}}, tmp_path / files["1"])
    assert codes(findings(tmp_path, status=1)) == {"missing-storage"}
    lost = {files["1"], "pytorch_optim_group.bin"}
    for name in lost:
        (tmp_path / name).unlink()
    found = findings(tmp_path, status=1)
    assert codes(found) == {"missing-file"} and {finding["file"] for finding in found} == lost


def test_a_file_beside_the_weights_with_a_flipped_first_byte_is_damaged(tmp_path):
    flips.torch_file(tmp_path)
    torch.save({"step": 1}, tmp_path / "scheduler.pt")
    subject = flips.Subject(tmp_path, tmp_path / "scheduler.pt", dict)
    for _ in subject.flip([0]):
        assert "no torch.save record" in findings(tmp_path, status=1)[0]["message"]
