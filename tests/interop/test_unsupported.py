"""Formats that shardkit recognises, and refuses by name."""

import io
import zipfile

import pytest
import torch
from harness import refusal


def test_the_pre_zip_format_of_torch_save_is_named(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert "pre-zip format is not supported" in refusal("inspect", tmp_path / "old.pt")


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
