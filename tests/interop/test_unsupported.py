"""Formats that shardkit recognises, and refuses by name."""

import io
import tarfile
import zipfile

import pytest
import torch
import torch_files
from harness import refusal


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_named(tmp_path):
    # PyTorch 2.16 has dropped the public name, torch.jit.trace.
    torch.jit._trace.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "traced.pt")
    assert "TorchScript archives are not supported" in refusal("validate", tmp_path / "traced.pt")


@pytest.mark.parametrize(
    ("name", "mode", "opened"),
    [
        ("model.nemo", "w", "model.nemo"),
        ("model.nemo", "w:gz", "model.nemo"),
        ("oldest.pth", "w", "oldest.pth"),
        ("pytorch_model.bin", "w", "."),
    ],
)
def test_a_tar_archive_is_named(tmp_path, name, mode, opened):
    with tarfile.open(tmp_path / name, mode) as archive:
        archive.addfile(tarfile.TarInfo("storages"))
    assert "a tar archive, which is not supported" in refusal("validate", tmp_path / opened)


@pytest.mark.parametrize("opened", [".", "in", "in/data.pkl"])
def test_an_unpacked_zip_is_named(tmp_path, opened):
    torch.save({"w": torch.ones(2)}, tmp_path / "in.pt")
    with zipfile.ZipFile(tmp_path / "in.pt") as archive:
        archive.extractall(tmp_path / "out")
    assert "was unpacked (data.pkl" in refusal("validate", tmp_path / "out" / opened)


def test_a_zip_of_another_program_is_not_called_damaged(tmp_path):
    with zipfile.ZipFile(tmp_path / "arrays.bin", "w") as archive:
        archive.writestr("a.npy", "x")
    assert "a zip that torch.save did not write" in refusal("validate", tmp_path / "arrays.bin")


def test_a_compression_that_pytorch_lacks_is_named(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "in.pt")
    torch_files.rezip(tmp_path / "in.pt", tmp_path / "bzip2.pt", zipfile.ZIP_BZIP2)
    with pytest.raises(RuntimeError, match="unsupported method"):
        torch.load(tmp_path / "bzip2.pt")
    assert "compression method 12 is not supported" in refusal("validate", tmp_path / "bzip2.pt")


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_under_protocol_0_are_refused_as_by_pytorch(tmp_path, is_zip):
    options = {"pickle_protocol": 0, "_use_new_zipfile_serialization": is_zip}
    torch.save({"w": torch.ones(2)}, tmp_path / "in.pt", **options)
    with pytest.raises(AssertionError):
        torch.load(tmp_path / "in.pt", weights_only=False)
    assert "pickle protocol 0 are not supported" in refusal("validate", tmp_path / "in.pt")


def test_big_endian_records_are_named(tmp_path):
    buffer = io.BytesIO()
    torch.save({"w": torch.ones(2)}, buffer)
    with zipfile.ZipFile(buffer) as little, zipfile.ZipFile(tmp_path / "big.pt", "w") as big:
        for name in little.namelist():
            big.writestr(name, b"big" if name.endswith("byteorder") else little.read(name))
    assert "big-endian records are not supported" in refusal("inspect", tmp_path / "big.pt")


def test_a_gguf_model_is_named(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0")
    assert "is a GGUF model, which is not supported" in refusal("inspect", tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("file", "framework"), [("0_0.distcp", "PaddlePaddle"), ("_CHECKPOINT_METADATA", "Orbax")]
)
def test_the_folder_of_another_framework_is_named(tmp_path, file, framework):
    (tmp_path / file).write_text("x")
    assert f"{framework} checkpoint, which is not supported" in refusal("inspect", tmp_path)
