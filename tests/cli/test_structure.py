"""The shape of the source tree, as docs/architecture.md gives it."""

import re

from harness import ROOT

LAYERS = [
    *(f"lib/{name}" for name in ("text", "support", "numeric", "geometry", "io", "model", "read")),
    *(f"lib/{name}" for name in ("layout", "plan", "check", "compare", "copy")),
    *(f"formats/{name}" for name in ("pickle", "common", "torch_save", "safetensors", "dcp")),
    *(f"formats/{name}" for name in ("rank_files", "deepspeed")),
    "formats",
    "cli",
]


def layer_of(path):
    return next(n for n, layer in enumerate(LAYERS) if path.startswith(layer + "/"))


def test_includes_point_one_way():
    includes = [
        (str(file.relative_to(ROOT)), included)
        for top in ("lib", "formats", "cli")
        for file in (ROOT / top).rglob("*.[ch]pp")
        for included in re.findall(r'^#include "((?!shardkit/).*)"', file.read_text(), re.M)
    ]
    assert len(includes) > 100
    assert [pair for pair in includes if layer_of(pair[1]) > layer_of(pair[0])] == []
