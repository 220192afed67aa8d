"""Times shardkit beside PyTorch and coreutils, in turns, on the same files. Figures are medians.

PyTorch's start-up is not counted, and shardkit's is. Workloads are made on first use and kept.
"""

import argparse
import signal
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))
import framework_jobs  # noqa: E402
import processor_jobs  # noqa: E402
import races  # noqa: E402
import s3_jobs  # noqa: E402
import scaling_jobs  # noqa: E402
import slow_jobs  # noqa: E402
from measuring import Bench  # noqa: E402

MODULES = (races, processor_jobs, slow_jobs, framework_jobs, s3_jobs, scaling_jobs)
JOBS = {name: job for module in MODULES for name, job in module.JOBS.items()}
GROUPS = {"races": races.JOBS, "processor": processor_jobs.JOBS, "slow": slow_jobs.COUNTED}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs",
        nargs="*",
        default=["races"],
        help=f"{', '.join(JOBS)}; or a group of them: {', '.join(GROUPS)}",
    )
    parser.add_argument(
        "--data", type=Path, default="/dev/shm/shardkit-bench", help="for workloads and outputs"
    )
    parser.add_argument(
        "--disk",
        type=Path,
        default="/var/tmp/shardkit-bench-disk",
        help="the same for the job `disk`, on a real one",
    )
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    names = [name for word in args.jobs for name in GROUPS.get(word, [word])]
    if unknown := [name for name in names if name not in JOBS]:
        parser.error(f"no such job: {', '.join(unknown)}")

    # By an exception, so that a job ends the server or the mount that it started.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    bench = Bench(args.data.resolve(), args.disk.resolve(), args.runs)
    bench.data.mkdir(parents=True, exist_ok=True)
    for name in names:
        print(f"{name}: {JOBS[name](bench)}", flush=True)


if __name__ == "__main__":
    main()
