"""An S3 server on loopback, and a proxy in front of it that counts, delays and breaks requests."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import socket
import subprocess
import threading
import time

import boto3
import pytest
from botocore.config import Config
from harness import SANITIZER_OPTIONS

ACCESS_KEY, SECRET_KEY, REGION = "shardkit", "not-a-real-secret", "eu-north-1"
MINIO = os.environ.get("SHARDKIT_MINIO")
LEASE = ".shardkit-lease"
needs_minio = pytest.mark.skipif(
    not MINIO, reason="needs MinIO, which ./dev installs if micromamba is there"
)


class Server:
    """MinIO; or where there is none, moto, which checks no signature and keeps nothing on disk."""

    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __enter__(self):
        self.start()
        try:
            for attempts_left in reversed(range(200)):
                try:
                    client(self.port).create_bucket(
                        Bucket="runs", CreateBucketConfiguration={"LocationConstraint": REGION}
                    )
                    return self
                except Exception:
                    if not attempts_left:
                        raise
                    time.sleep(0.2)
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        moto = os.environ.get("SHARDKIT_MOTO", "moto_server")
        command = [moto, "-H", "127.0.0.1", "-p", str(self.port)]
        if MINIO:
            command = [
                MINIO,
                "server",
                "--quiet",
                "--address",
                f"127.0.0.1:{self.port}",
                self.folder,
            ]
        settings = {"ROOT_USER": ACCESS_KEY, "ROOT_PASSWORD": SECRET_KEY, "REGION": REGION}
        settings |= {"UPDATE": "off", "BROWSER": "off", "CALLHOME_ENABLE": "off", "CI_CD": "on"}
        settings |= {"DOMAIN": "localhost"}
        variables = {f"MINIO_{name}": value for name, value in settings.items()}
        self.process = subprocess.Popen(
            command,
            env=variables | {"HOME": str(self.folder)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def stop(self):
        self.process.kill()
        self.process.wait()

    def restart_with_tls(self):
        """Returns MinIO's new certificate for localhost, which is its own authority."""
        self.stop()
        folder = self.folder / ".minio/certs"
        folder.mkdir(parents=True, exist_ok=True)
        certificate = folder / "public.crt"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
        files = "-keyout", folder / "private.key", "-out", certificate
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
        self.start()
        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        url = f"https://localhost:{self.port}"
        secure = boto3.client("s3", REGION, endpoint_url=url, verify=str(certificate), **keys)
        secure.get_waiter("bucket_exists").wait(Bucket="runs")
        return certificate


@contextlib.contextmanager
def server(folder):
    """Yields the port."""
    with Server(folder) as running:
        yield running.port


@functools.cache
def client(port, service="s3"):
    config = Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy")
    keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    return boto3.client(
        service, REGION, endpoint_url=f"http://127.0.0.1:{port}", config=config, **keys
    )


def upload(port, folder, prefix):
    uploader = client(port)
    for file in folder.rglob("*"):
        if file.is_file():
            uploader.put_object(
                Bucket="runs", Key=f"{prefix}/{file.relative_to(folder)}", Body=file.read_bytes()
            )
    return f"s3://runs/{prefix}"


def keys(port, prefix):
    pages = client(port).get_paginator("list_objects_v2").paginate(Bucket="runs", Prefix=prefix)
    return [item["Key"] for page in pages for item in page.get("Contents", [])]


def read(port, key):
    return client(port).get_object(Bucket="runs", Key=key)["Body"].read()


def snapshot(port, key):
    """As harness.snapshot, for a prefix or one object."""
    names = {name: name[len(key) + 1 :] for name in keys(port, key + "/")}
    names |= {key: "."} if key in keys(port, key) else {}
    return {name: hashlib.sha256(read(port, whole)).hexdigest() for whole, name in names.items()}


def uploads(port, key, names):
    """The open uploads to these files of an output. MinIO lists them only key by key."""
    wanted = [key if name == "." else f"{key}/{name}" for name in names]
    lists = [client(port).list_multipart_uploads(Bucket="runs", Prefix=one) for one in wanted]
    return [upload["Key"] for found in lists for upload in found.get("Uploads", [])]


def environment(port, **changes):
    """Nothing of the user's own, so that no request can go anywhere else."""
    variables = {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
        "HOME": os.devnull,
    }
    return (
        variables | SANITIZER_OPTIONS | changes | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    )


def header(request, name):
    found = re.search(rf"^{name}: (.*)\r$", request, re.I | re.M)
    return found and found[1]


def is_part(request):
    return "partNumber=" in request


def is_completion(request):
    return request.startswith("POST") and "uploadId=" in request


def error(status, code):
    return reply(status, f"<Error><Code>{code}</Code></Error>")


def reply(status, body=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


class Proxy:
    """`decide` gets the head of each request. It returns None to pass it, a reply to give in its
    place, "cut" to lose the end of its reply, "lose" to lose all of that, or "garble" to change a
    byte of its body."""

    def __init__(self, upstream, decide=lambda request: None):
        self.upstream, self.decide = upstream, decide
        self.requests, self.received, self.connections = [], [], 0
        self.round_trips = 0
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                self.connections += 1
                threading.Thread(target=self.forward, args=(near,), daemon=True).start()

    def forward(self, near):
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with (
            contextlib.suppress(OSError),
            near,
            near.makefile("rb") as lines,
            socket.create_connection(("127.0.0.1", self.upstream)) as far,
        ):
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            latest = {}
            threading.Thread(target=self.answer, args=(far, near, latest), daemon=True).start()
            while head := b"".join(itertools.takewhile(bytes.strip, lines)):
                request = head.decode() + "\r\n"
                body = lines.read(int(header(request, "content-length") or 0))
                self.requests.append(request)
                # A request comes one round trip after the last reply that was sent before it.
                latest["depth"] = self.round_trips + 1
                verdict = latest["verdict"] = self.decide(request)
                if verdict == "garble":
                    body = body[:-1] + bytes([body[-1] ^ 1])
                if isinstance(verdict, bytes):
                    near.sendall(verdict)
                else:
                    far.sendall(request.encode() + body)
            far.shutdown(socket.SHUT_RDWR)

    def answer(self, far, near, latest):
        buffer = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            while count := far.recv_into(buffer):
                self.received.append(count)
                self.round_trips = max(self.round_trips, latest["depth"])
                kept = {"cut": count - 1, "lose": 0}.get(latest["verdict"], count)
                near.sendall(buffer[:kept])
                if kept < count:
                    break
        with contextlib.suppress(OSError):
            near.shutdown(socket.SHUT_RDWR)
