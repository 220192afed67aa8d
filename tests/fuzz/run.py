"""Fuzz each parser from the fixtures: run.py SHARDKIT_FUZZ WORK_DIR [SECONDS] [TARGET...].

What a target finds lands in WORK_DIR/findings. Copy it to seeds/<target> with the fix; the unit
tests run everything there.
"""

import hashlib
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
FIXTURES = HERE.parent / "fixtures"
LARGEST_INPUT = 16384
TARGETS = ["pickle", "record", "index", "safetensors", "layout", "plan", "flat_params"]
TARGETS += ["texts", "writers", "mapping"]


def read(pattern):
    return [path.read_bytes() for path in FIXTURES.rglob(pattern) if path.is_file()]


def records():
    starts = b"PK\x03\x04"
    for data in read("*.distcp"):
        while data.startswith(starts) and (end := data.find(b"PK\x05\x06")) > 0:
            yield data[: end + 22]
            data = data[end + 22 :]
    yield from read("*.pt")


def pickles():
    for path in filter(zipfile.is_zipfile, FIXTURES.rglob("*.pt")):
        with zipfile.ZipFile(path) as archive:
            yield from (archive.read(n) for n in archive.namelist() if n.endswith("data.pkl"))
    yield from (record[64:] for record in records() if len(record) < 2000)


def members(path):
    """A file as writers.hpp packs it: a zip is taken apart, so that mutations get past its CRCs."""
    if path.suffix != ".pt" or not zipfile.is_zipfile(path):
        return [(path.name, path.read_bytes())]
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if n.endswith("/data.pkl") or "/data/" in n]
        return [(f"{path.name}/{n.split('/', 1)[1]}", archive.read(n)) for n in names]


def folders():
    for folder in FIXTURES.glob("good/*/ckpt"):
        files = [m for path in sorted(folder.iterdir()) if path.is_file() for m in members(path)]
        # Rank files are a checkpoint without their optimizer's too, and then fit the limit.
        for chosen in (files, [file for file in files if file[0].startswith("model_")]):
            packed = b"".join(b"\n==> %s\n%s" % (name.encode(), data) for name, data in chosen)
            if 0 < len(packed) <= LARGEST_INPUT:
                yield packed


def seeds(target):
    from_fixtures = {
        "pickle": pickles,
        "record": records,
        "writers": folders,
        "index": lambda: read("*.metadata"),
        "safetensors": lambda: read("*.safetensors"),
        "flat_params": lambda: read("flat_params.json"),
        "texts": lambda: map(Path.read_bytes, (HERE / "../../formats/frameworks").glob("*.json")),
        "mapping": lambda: map(Path.read_bytes, (HERE / "../../formats/mappings").glob("*.json")),
    }
    yield from from_fixtures.get(target, list)()
    yield from (path.read_bytes() for path in (HERE / "seeds" / target).glob("*"))


def fuzz(program, work, seconds, target):
    corpus = work / "corpus" / target
    if not corpus.exists():
        corpus.mkdir(parents=True)
        for seed in seeds(target):
            (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    log = work / f"{target}.log"
    with log.open("w") as output:
        done = subprocess.run(
            [program, corpus, f"-max_total_time={seconds}", f"-max_len={LARGEST_INPUT}"]
            + ["-timeout=120", f"-artifact_prefix={work}/findings/{target}-"],
            env=os.environ | {"SHARDKIT_FUZZ_TARGET": target},
            stderr=output,
        )
    print(f"{target}: {log.read_text().splitlines()[-1]}", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    program, work = sys.argv[1], Path(sys.argv[2])
    seconds = int(sys.argv[3]) if len(sys.argv) > 3 else 600
    (work / "findings").mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda t: fuzz(program, work, seconds, t), sys.argv[4:] or TARGETS))
    sys.exit(0 if all(passed) else 1)
