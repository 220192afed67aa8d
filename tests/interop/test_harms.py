"""After any one harm to a step, `validate` names it, or the file's own library loads equal values,
or the format has no way to show it. This file lists the last kind.

tests/cli/test_failed_reads.py has the same steps under a failed read.
"""

import io
import os
import random
import re
import struct
import zipfile
import zlib
from fnmatch import fnmatch

import owners
import pytest
from harness import report
from steps import REAL_STEPS, copy

TRIES = int(os.environ.get("SHARDKIT_FLIPS", 4))
PAGE = 4096
# Such a key, its place in the pickle's memo, and the opcode of a small integer.
COUNT_IN_A_PICKLE = re.compile(
    rb"\0(step|global_steps?|iteration|last_epoch)(q.|r....)K", re.DOTALL
)
ENDINGS = (".pt", ".pth", ".bin", ".safetensors", ".distcp", ".metadata", ".index.json")

# The files whose loss nothing that is left in a step can show. Beside an earlier step, `latest` and
# `validate --against` do show most of them.
LOST_UNSEEN = [
    # A job may save none of these, and no tensor depends on them.
    "*config.json",
    "training_args.bin",
    "rng_state.pth",
    "meta.pt",
    "metadata.pkl",
    "*/data.pt",
    # A run needs no pointer.
    "latest",
    "latest_checkpointed_iteration.txt",
]
LOST_UNSEEN_IN = {
    # ZeRO has the weights and the scheduler too, and the Trainer may save no others.
    "trainer-deepspeed": ["model.safetensors", "scheduler.pt"],
    "verl-lora": ["*/lora_adapter/adapter_model.safetensors"],
    # Nothing counts the layers that have parameters, nor the last rank.
    "zero-pipeline": ["*/layer_*"],
    "ecosystem/olmo-core-fsdp2-w2": ["train/rank1.pt"],
}

# The ranks' files that hold no counter and no replica that another file holds too.
STALE_UNSEEN_IN = {
    "zero-pipeline": ["*/layer_*", "*_optim_states.pt"],
    "verl-lora": ["*/model_world_size_*", "*/extra_state_*"],
    "ecosystem/verl-fsdp1-shardedtensor-w4": ["model_world_size_*"],
    "ranks/verl-fsdp2-flat": ["model_world_size_*"],
    # DCP stores each value once.
    "lightning": ["*.distcp"],
    "accelerate": ["pytorch_model_fsdp_0/*.distcp"],
    "ecosystem/fsdp1-local-dcp-origparams-w4": ["*.distcp"],
    "ecosystem/megatron-0.12-model-space-tp2-dp2": ["*.distcp"],
    "ecosystem/olmo-core-fsdp2-w2": ["*.distcp"],
}


class Step:
    def __init__(self, name, folder):
        self.path = copy(REAL_STEPS[name], folder / "step")
        self.before = self.verdict(status=0)

    def verdict(self, status=(0, 1, 2)):
        """The codes of the errors and warnings, or the message of a refusal."""
        found = report("validate", self.path, status=status)
        if "error" in found:
            return found["error"]["message"]
        return [f["code"] for f in found["findings"] if f["severity"] != "note"]

    def files(self):
        return sorted(f for f in self.path.rglob("*") if f.is_file() and f.stat().st_size > 0)

    def passes_with(self, file, content):
        """Whether `validate` says nothing new while the file has this content, or is gone."""
        sound = file.read_bytes()
        file.unlink() if content is None else file.write_bytes(content)
        verdict = self.verdict()
        file.write_bytes(sound)
        is_refusal = isinstance(verdict, str)
        assert not is_refusal or file.name in verdict or content is None, verdict
        return verdict == self.before

    def name_of(self, file):
        return str(file.relative_to(self.path))


def members(name, content):
    """Each member of the file's zips, with the range of its bytes."""
    for where in owners.record_ranges(content) if name.endswith(".distcp") else [slice(0, None)]:
        archive = content[where]
        for member in zipfile.ZipFile(io.BytesIO(archive)).infolist():
            name_and_extra = struct.unpack_from("<HH", archive, member.header_offset + 26)
            start = where.start + member.header_offset + 30 + sum(name_and_extra)
            yield member, range(start, start + member.compress_size)


def positions_to_flip(name, content, seeded):
    """Some in the data, and as many in the index or the headers."""
    if content.startswith(b"PK"):
        data = {position for _, where in members(name, content) for position in where}
    elif name.endswith(".safetensors"):
        data = set(range(8 + int.from_bytes(content[:8], "little"), len(content)))
    else:
        data = set()
    kinds = sorted(data), sorted(set(range(len(content))) - data)
    return [seeded.choice(kind) for kind in kinds if kind for _ in range(TRIES)]


def damaged_copies(name, content, seeded):
    for position in positions_to_flip(name, content, seeded):
        flipped = bytearray(content)
        flipped[position] ^= 1 << seeded.randrange(8)
        yield f"bit at {position}", bytes(flipped)
    start = seeded.randrange(0, len(content), PAGE)
    end = min(start + PAGE, len(content))
    yield f"page at {start}", content[:start] + bytes(end - start) + content[end:]


def has_no_way_to_show(name, was, loaded):
    """Of a change that the library loads. No checksum covers these."""
    if name.endswith(".safetensors"):
        return True
    # DCP's index spells each key once, so a key with another letter is as good as any.
    return name.endswith(".metadata") and list(was.values()) == list(loaded.values())


@pytest.mark.parametrize("name", REAL_STEPS)
def test_a_flipped_bit_or_a_zeroed_page(tmp_path, name):
    step, seeded, unnoticed = Step(name, tmp_path), random.Random(name), []
    for file in (file for file in step.files() if file.name.endswith(ENDINGS)):
        sound = file.read_bytes()
        was = owners.load(file.name, sound, sound)
        assert was is not None, file
        for harm, content in damaged_copies(file.name, sound, seeded):
            if not step.passes_with(file, content):
                continue
            loaded = owners.load(file.name, content, sound)
            if loaded != was and not (loaded and has_no_way_to_show(file.name, was, loaded)):
                unnoticed.append(f"{step.name_of(file)}: {harm}")
    assert unnoticed == []


def assert_only_listed(unnoticed, listed):
    unlisted = [name for name in unnoticed if not any(fnmatch(name, glob) for glob in listed)]
    assert not unlisted, " ".join(unlisted)
    assert [glob for glob in listed if not any(fnmatch(name, glob) for name in unnoticed)] == []


@pytest.mark.parametrize("name", REAL_STEPS)
def test_a_lost_file(tmp_path, name):
    step = Step(name, tmp_path)
    unnoticed = [step.name_of(file) for file in step.files() if step.passes_with(file, None)]
    unnoticed = [file for file in unnoticed if not any(fnmatch(file, g) for g in LOST_UNSEEN)]
    assert_only_listed(unnoticed, LOST_UNSEEN_IN.get(name, []))


def as_saved_a_step_later(name, content):
    """Its counts of steps are one higher, its other tensors have moved, and its CRCs are valid."""
    later = bytearray(content)
    for member, where in members(name, content):
        body = bytearray(content[where.start : where.stop])
        if member.filename.endswith("data.pkl"):
            for count in COUNT_IN_A_PICKLE.finditer(bytes(body)):
                body[count.end()] += 1
        elif "/data/" not in member.filename:
            continue
        elif len(body) == 4 and (count := struct.unpack("<f", body)[0]).is_integer():
            body = struct.pack("<f", count + 1)
        else:
            body[2::4] = bytes(byte ^ 0x20 for byte in body[2::4])
        later[where.start : where.stop] = body
        # The CRC stands in the member's descriptor and in the zip's directory.
        old = struct.pack("<I", member.CRC)
        new = struct.pack("<I", zlib.crc32(body))
        later[where.stop : where.stop + 8] = later[where.stop : where.stop + 8].replace(old, new)
        ending = struct.pack("<I", member.header_offset) + member.filename.encode()
        entry = later.index(ending, where.stop) - 42
        later[entry + 16 : entry + 20] = new
    assert owners.load(name, bytes(later), content) is not None
    return bytes(later)


@pytest.mark.parametrize("name", REAL_STEPS)
def test_a_file_of_another_save(tmp_path, name):
    step, unnoticed = Step(name, tmp_path), []
    for file in step.files():
        sound = file.read_bytes()
        if not sound.startswith(b"PK") or not any(map(str.isdigit, step.name_of(file))):
            continue
        later = as_saved_a_step_later(file.name, sound)
        if later != sound and step.passes_with(file, later):
            unnoticed.append(step.name_of(file))
    assert_only_listed(unnoticed, STALE_UNSEEN_IN.get(name, []))
