"""An S3 server on loopback, and a proxy in front of it that counts, delays and breaks requests."""

import contextlib
import os
import socket
import subprocess
import threading
import time

import boto3
from botocore.config import Config

ACCESS_KEY, SECRET_KEY, REGION = "shardkit", "not-a-real-secret", "eu-north-1"
MINIO = os.environ.get("SHARDKIT_MINIO")


@contextlib.contextmanager
def server(folder):
    """MinIO; or where there is none, moto, which checks no signature. Yields the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ.get("SHARDKIT_MOTO", "moto_server"), "-H", "127.0.0.1", "-p", str(port)]
    if MINIO:
        command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]
    settings = {"ROOT_USER": ACCESS_KEY, "ROOT_PASSWORD": SECRET_KEY, "REGION": REGION}
    settings |= {"UPDATE": "off", "BROWSER": "off", "CALLHOME_ENABLE": "off", "CI_CD": "on"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()} | {
        "HOME": str(folder)
    }
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            location = {"LocationConstraint": REGION}
            for attempts_left in reversed(range(200)):
                try:
                    client(port).create_bucket(Bucket="runs", CreateBucketConfiguration=location)
                    break
                except Exception:
                    if not attempts_left:
                        raise
                    time.sleep(0.2)
            yield port
        finally:
            process.kill()


def client(port):
    config = Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy")
    keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    return boto3.client(
        "s3", REGION, endpoint_url=f"http://127.0.0.1:{port}", config=config, **keys
    )


def upload(port, folder, prefix):
    uploader = client(port)
    for file in folder.rglob("*"):
        if file.is_file():
            uploader.put_object(
                Bucket="runs", Key=f"{prefix}/{file.relative_to(folder)}", Body=file.read_bytes()
            )
    return f"s3://runs/{prefix}"


def environment(port, **changes):
    """Nothing of the user's own, so that no request can go anywhere else."""
    variables = {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
    }
    return (
        variables
        | {"HOME": os.devnull}
        | changes
        | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
    )


def reply(status, body=""):
    return f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


class Proxy:
    """`decide` gets each request, and returns None to pass it, "cut" to drop its reply, or a reply."""

    def __init__(self, upstream, decide=lambda request: None):
        self.upstream, self.decide = upstream, decide
        self.requests, self.received, self.connections = [], [], 0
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
        far, cut = socket.create_connection(("127.0.0.1", self.upstream)), threading.Event()
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self.answer, args=(far, near, cut), daemon=True).start()
        with near, far, contextlib.suppress(OSError):
            while request := near.recv(65536):  # a GET has no body, and fits one packet
                self.requests.append(request.decode())
                verdict = self.decide(request.decode())
                if verdict == "cut":
                    cut.set()
                if isinstance(verdict, bytes):
                    near.sendall(verdict)
                else:
                    far.sendall(request)
            far.shutdown(socket.SHUT_RDWR)

    def answer(self, far, near, cut):
        buffer = memoryview(bytearray(1 << 20))
        with contextlib.suppress(OSError):
            while count := far.recv_into(buffer):
                self.received.append(count)
                near.sendall(buffer[: count - 1 if cut.is_set() else count])
                if cut.is_set():
                    break
            near.shutdown(socket.SHUT_RDWR)
