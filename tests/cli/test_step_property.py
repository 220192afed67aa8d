"""Everything is accounted for: no harm to any one file of any part goes unreported."""

import io
import os
import random
import re
import struct
import zipfile

import pytest
from harness import report, run
from steps import REAL_STEPS, copy, flip

ENDINGS = (".pt", ".pth", ".bin", ".safetensors", ".distcp", ".metadata", ".index.json")
FLIPS_PER_FILE = int(os.environ.get("SHARDKIT_FLIPS", 3))


def files_of_parts(step):
    files = [file for file in step.rglob("*") if file.name.endswith(ENDINGS)]
    return sorted(file for file in files if file.stat().st_size > 0)


def archives_in(file):
    """Each zip in the file, with its offset."""
    content = file.read_bytes()
    if file.suffix != ".distcp":
        return [(0, content)] if content.startswith(b"PK") else []
    # The records lie end to end, and each ends in a zip's last header, of 22 bytes.
    ends = [found.start() + 22 for found in re.finditer(b"PK\x05\x06", content)]
    return [(start, content[start:end]) for start, end in zip([0, *ends], ends)]


def checksummed_ranges(file):
    ranges = []
    for offset, archive in archives_in(file):
        for member in zipfile.ZipFile(io.BytesIO(archive)).infolist():
            name_and_extra = struct.unpack_from("<HH", archive, member.header_offset + 26)
            start = offset + member.header_offset + 30 + sum(name_and_extra)
            if member.CRC != 0:
                ranges.append(range(start, start + member.compress_size))
    return ranges


def harms(file, seeded):
    """Each is a description and a function that does it."""
    yield "removed", file.unlink
    # A text may lose the blanks at its end and stay whole.
    length = seeded.randrange(len(file.read_bytes().rstrip(b"\n")))
    yield f"cut to {length}", lambda: os.truncate(file, length)
    ranges = checksummed_ranges(file)
    for chosen in seeded.sample(ranges, min(FLIPS_PER_FILE, len(ranges))):
        position = seeded.choice(chosen)
        yield f"flipped at {position}", lambda position=position: flip(file, position)


def findings(step, sound, status):
    found = report("validate", step, "--deep", "--against", sound, status=status)["findings"]
    return {(f["code"], f["severity"], f["file"], f["key"]) for f in found}


@pytest.mark.parametrize("name", REAL_STEPS)
def test_harm_to_any_file_of_a_part_adds_a_finding(tmp_path, name):
    sound = REAL_STEPS[name]
    step = copy(sound, tmp_path / "step")
    before = findings(step, sound, status=0)
    seeded = random.Random(name)
    files = files_of_parts(step)
    assert len(files) > 1

    unnoticed = []
    for file in files:
        content = file.read_bytes()
        for description, harm in list(harms(file, seeded)):
            harm()
            if not findings(step, sound, status=(0, 1)) - before:
                unnoticed.append(f"{file.relative_to(step)} {description}")
            file.write_bytes(content)
    assert unnoticed == []
    run("validate", step, "--deep", "--against", sound)
