"""A file that shardkit cannot interpret is still checked as far as its checksums go."""

import torch
from harness import codes, report


def test_the_crcs_of_an_unsupported_file_beside_the_weights_are_checked(tmp_path):
    torch.save({"w": torch.ones(4)}, tmp_path / "model.pt")
    file, values = tmp_path / "optimizer.pt", torch.arange(8.0)
    torch.save({"a.b": values, "a": {"b": 1}}, file)
    (unread,) = report("validate", tmp_path)["findings"]
    assert unread["code"] == "unread" and "two values flatten" in unread["message"]
    file.write_bytes(file.read_bytes().replace(values.numpy().tobytes(), bytes(32)))
    found = report("validate", tmp_path, status=1)["findings"]
    assert codes(found) == {"checksum", "unread"} and found[0]["file"] == "optimizer.pt"
