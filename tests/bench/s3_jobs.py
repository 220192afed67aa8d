"""Jobs on a MinIO server on loopback."""

import os
import time
from contextlib import contextmanager
from functools import partial

import s3
from harness import SHARDKIT
from measuring import remove, time_and_memory


@contextmanager
def server(bench):
    """Its port, and the folder that holds its objects."""
    folder = bench.data / "server"
    folder.mkdir(exist_ok=True)
    with s3.server(folder) as port:
        yield port, folder
    remove(folder)


def distant(port):
    return s3.Proxy(port, lambda request: time.sleep(0.02))


def remote(bench):
    with server(bench) as (port, _), s3.Proxy(port) as near, distant(port) as far:
        url = s3.upload(port, bench.workload("llama"), "llama")
        check = partial(bench.measure, f"{SHARDKIT} validate {url} --deep")
        quick, slow = bench.in_turns(
            *(partial(check, env=s3.environment(proxy.port)) for proxy in (near, far))
        )
    return (
        f"a deep check takes {quick.seconds:.1f} s, and {slow.seconds:.1f} s "
        f"with 20 ms added to each request ({slow.seconds / quick.seconds:.2f}x)"
    )


def upload(bench):
    local, plain = bench.workload("llama"), bench.data / "six"
    bench.measure(f"{SHARDKIT} reshard {local} {plain} --world-size 6 --force")
    with server(bench) as (port, folder):
        env = s3.environment(port, PATH=os.environ["PATH"])
        s5cmd = f"s5cmd --log error --endpoint-url {env['AWS_ENDPOINT_URL']}"
        source = s3.upload(port, local, "llama")

        def timed(command):
            result = bench.measure(command, env=env)
            bench.measure(f"{s5cmd} rm 's3://runs/out/*'", env=env)
            # MinIO would keep what is deleted for minutes, which here means in memory.
            for trash in folder.glob(".minio.sys/tmp/.trash/*"):
                remove(trash)
            return result

        send = f"{s5cmd} cp {plain}/ s3://runs/out/"
        commands = [
            f"{SHARDKIT} reshard {local} s3://runs/out -q --world-size 6",
            send,
            f"{SHARDKIT} reshard {source} s3://runs/out -q --world-size 6",
            f"{s5cmd} cp '{source}/*' {{out}}/ && {send}",
        ]
        results = bench.in_turns(*(partial(timed, command) for command in commands))
    remove(plain)
    return "; ".join(
        f"{name} {time_and_memory(ours, 1)}, "
        f"s5cmd {time_and_memory(theirs, 1)} ({ours.seconds / theirs.seconds:.2f}x)"
        for name, (ours, theirs) in (
            ("to a bucket", results[:2]),
            ("bucket to bucket", results[2:]),
        )
    )


def round_trips(bench):
    with server(bench) as (port, _), distant(port) as far:
        url = s3.upload(port, bench.workload("thousand"), "thousand")
        command = f"{SHARDKIT} inspect {url}/model.pt | grep '1,000 tensors'"
        seconds = bench.measure(command, env=s3.environment(far.port)).seconds
    return f"{len(far.requests)} requests, {far.round_trips} in a row, {seconds:.2f} s"


JOBS = {job.__name__: job for job in (remote, upload, round_trips)}
