"""The shape of the source tree, as docs/architecture.md gives it."""

import re

from harness import ROOT

LIB_LAYERS = [
    *("include", "base", "numeric", "geometry", "io", "state_dict", "read", "layout", "check"),
    *("compare", "copy", "format", "transform", "inventory", "verdict", "write", "api"),
]
# Other formats may build on these, which come in this order. A new format needs no line here.
SHARED_FORMATS = ["pickle", "common", "torch_save", "safetensors", "hugging_face", "megatron"]
HELPERS_OF_CLI = {"lib/base/text.hpp", "lib/base/keys.hpp", "lib/base/json.hpp"}

FORMAT_KNOWLEDGE = re.compile(
    r"""megatron|accelerate|deepspeed|\bverl\b|lightning|olmo|torchtitan|hugging|safetensors|gguf|orbax
    |torch\.save|distcp|\.metadata\b|"\.(pt|pth|bin|ckpt|npy)"|PK\\3|\\x93|shardkit-plan""",
    re.I | re.X,
)
# The table of finding codes is the one list of them, and a released code is named for Megatron.
RELEASED_CODE = re.compile("megatron[-_]optimizer")


def sources(top):
    """Each file's path from the root, with its text."""
    found = {str(f.relative_to(ROOT)): f.read_text() for f in (ROOT / top).rglob("*.[ch]pp")}
    assert len(found) > 10
    return found


def includes(top):
    """Pairs of a file and a header of this project that it includes, by their paths."""
    pairs = []
    for path, text in sources(top).items():
        quoted = re.findall(r'^\s*#\s*include\s*"(.*)"', text, re.M)
        angled = re.findall(r"^\s*#\s*include\s*<((?:lib|formats|cli|shardkit)/.*)>", text, re.M)
        for header in quoted + angled:
            assert ".." not in header, path
            is_installed = header.startswith("shardkit/")
            pairs.append((path, f"lib/include/{header}" if is_installed else header))
    assert len(pairs) > 10
    return pairs


def folder_of(path):
    return path.split("/")[1]


def test_lib_includes_only_its_own_earlier_layers():
    assert [pair for pair in includes("lib") if not pair[1].startswith("lib/")] == []
    backwards = [
        (path, header)
        for path, header in includes("lib")
        if LIB_LAYERS.index(folder_of(header)) > LIB_LAYERS.index(folder_of(path))
    ]
    assert backwards == []


def test_the_command_line_includes_only_the_installed_headers_and_its_helpers():
    def is_allowed(header):
        return header.startswith(("cli/", "lib/include/")) or header in HELPERS_OF_CLI

    assert [pair for pair in includes("cli") if not is_allowed(pair[1])] == []
    of_helpers = [pair for pair in includes("lib") if pair[0] in HELPERS_OF_CLI]
    assert [pair for pair in of_helpers if not is_allowed(pair[1])] == []


def test_a_format_includes_no_job_and_only_the_shared_formats():
    def is_allowed(path, header):
        if header.startswith("lib/"):
            return folder_of(header) not in ("inventory", "verdict", "write", "api")
        if not header.startswith("formats/"):
            return False
        own, other = folder_of(path), folder_of(header)
        usable = SHARED_FORMATS
        if own in SHARED_FORMATS:
            usable = SHARED_FORMATS[: SHARED_FORMATS.index(own)]
        return path == "formats/registry.cpp" or other == own or other in usable

    assert [pair for pair in includes("formats") if not is_allowed(*pair)] == []


def test_only_the_registry_lies_beside_the_formats():
    assert [file.name for file in (ROOT / "formats").glob("*.[ch]pp")] == ["registry.cpp"]


def test_lib_and_the_command_line_name_no_format_file_or_framework():
    assert FORMAT_KNOWLEDGE.search(sources("formats")["formats/torch_save/torch_save_format.cpp"])
    mentions = [
        (path, match[0])
        for path, text in (sources("lib") | sources("cli")).items()
        for match in FORMAT_KNOWLEDGE.finditer(RELEASED_CODE.sub("", text))
    ]
    assert mentions == []
