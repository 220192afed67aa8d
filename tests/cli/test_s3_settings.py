"""Endpoints and credentials, from the variables and files that AWS's own tools read."""

import contextlib
import datetime
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.parse

import pytest
import s3
from harness import BUILD, DEMO, SHARDKIT, refusal, run, snapshot

KEYS = f"aws_access_key_id = {s3.ACCESS_KEY}\naws_secret_access_key = {s3.SECRET_KEY}\n"
NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


@pytest.fixture(scope="module")
def demo(port):
    return s3.upload(port, DEMO, "settings")


def with_config(folder, port, text, **changes):
    (folder / "config").write_bytes(text.encode() if isinstance(text, str) else text)
    return s3.environment(port, AWS_CONFIG_FILE=str(folder / "config"), **NO_KEYS | changes)


@contextlib.contextmanager
def serving(answer):
    """A URL at which `answer` gives a status and a body for each request's headers and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = answer(
                self.headers, self.rfile.read(int(self.headers["content-length"] or 0))
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_POST = do_CONNECT = do_GET

        def log_message(self, *message):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def trap():
    """Variables that send every https request, and so any for AWS itself, to a proxy that refuses."""
    with serving(lambda headers, body: (403, "")) as url:
        yield {"https_proxy": url, "HTTPS_PROXY": url}


def test_the_tests_use_the_libcurl_that_was_built_against(port):
    """Otherwise the tests of conda-forge's libcurl could pass on the system's."""
    variables = s3.environment(port) | {"LD_TRACE_LOADED_OBJECTS": "1"}
    loaded = re.search(r"libcurl\.so\.4 => (\S+)", run(env=variables).stdout)
    found = re.search(r"DETAILS_CURL:INTERNAL=\[(.+?)\]", (BUILD / "CMakeCache.txt").read_text())
    assert os.path.samefile(loaded[1], found[1])


CONFIGS = {
    "services": (
        "default",
        "[default]\nservices = mine\nendpoint_url = {other}\n{keys}"
        "[services mine]\nsts =\n  endpoint_url = {other}\ns3 =\n  endpoint_url = {url}\n",
    ),
    "quoted": (
        "my job",
        '[profile "my job"]\nendpoint_url = {url}\n{keys}[default]\nendpoint_url={other}',
    ),
    "spelled out": (
        "default",
        "[profile default]\n# endpoint_url = {other}\nENDPOINT_URL: {url}\n{keys}",
    ),
    "nested": (
        "default",
        "[default]\r\nendpoint_url = {url}\r\nsts =\r\n\tendpoint_url = {other}\r\n\r\n{keys}",
    ),
    "virtual": (
        "default",
        "[default]\nendpoint_url = {url}\ns3 =\n  addressing_style = virtual\n{keys}",
    ),
}
ASK_BOTOCORE = """
import boto3, sys
client = boto3.client("s3")
print(client.generate_presigned_url("get_object", {"Bucket": "runs", "Key": "settings/.metadata"}))
"""


@s3.needs_minio
@pytest.mark.parametrize("name", CONFIGS)
def test_requests_go_where_botocore_sends_them(tmp_path, port, demo, trap, name):
    profile, text = CONFIGS[name]
    with s3.Proxy(port) as proxy, s3.Proxy(port) as other:
        urls = {"url": f"http://localhost:{proxy.port}", "other": f"http://localhost:{other.port}"}
        env = with_config(
            tmp_path, port, text.format(keys=KEYS, **urls), AWS_PROFILE=profile, **trap
        )
        del env["AWS_ENDPOINT_URL"]
        run("inspect", demo, env=env)
    plain = {key: value for key, value in env.items() if value and key != "LD_LIBRARY_PATH"}
    asked = subprocess.run(
        [sys.executable, "-c", ASK_BOTOCORE],
        env=plain | {"AWS_EC2_METADATA_DISABLED": "true"},
        capture_output=True,
        text=True,
        check=True,
    )
    wanted, last = urllib.parse.urlsplit(asked.stdout), proxy.requests[-1]
    assert (s3.header(last, "host"), last.split()[1]) == (wanted.netloc, wanted.path)
    assert other.requests == []


def test_a_file_with_a_byte_order_mark_is_read_and_one_in_utf16_is_named(tmp_path, port, demo):
    text = f"[default]\n{KEYS}"
    run("inspect", demo, env=with_config(tmp_path, port, text.encode("utf-8-sig")))
    assert "UTF-8" in refusal(
        "inspect", demo, env=with_config(tmp_path, port, text.encode("utf-16"))
    )


def test_the_requester_can_pay(tmp_path, port, demo):
    for text, changes in (
        ("request_payer = requester\n", {}),
        ("", {"AWS_REQUEST_PAYER": "requester"}),
    ):
        with s3.Proxy(port) as proxy:
            run(
                "inspect",
                demo,
                env=with_config(tmp_path, proxy.port, f"[default]\n{KEYS}{text}", **changes),
            )
        assert {s3.header(request, "x-amz-request-payer") for request in proxy.requests} == {
            "requester"
        }


LINE = "credential_process = aws configure export-credentials --profile 'job'"


@pytest.mark.parametrize(
    "text, reasons",
    [
        ("sso_session = work\nsso_account_id = 1\nsso_role_name = r", ["SSO", LINE]),
        ("sso_start_url = x", ["SSO", LINE]),
        (f"role_arn = arn\nsource_profile = job\n{KEYS}", ["role_arn", LINE]),
        ("login_session = x", ["login_session", LINE]),
        ("web_identity_token_file = token", ["needs a role"]),
        ("services = absent", ["names the services 'absent'"]),
        ("s3 =\n  addressing_style = dns", ["auto, path or virtual"]),
        ("credential_process = /absent/program", ["cannot run /absent/program"]),
        ("credential_process = /bin/sh -c 'echo log in first >&2; exit 1'", ["log in first"]),
        ("credential_process = /bin/echo hunter2", ["no JSON object"]),
        ("""credential_process = /bin/echo '{"Version": 2}'""", ["no Version 1"]),
        ("""credential_process = /bin/echo '{"Version": 1}'""", ["no AccessKeyId"]),
        ("credential_process = /bin/echo 'hunter2", ["quote left open"]),
    ],
)
def test_a_source_that_cannot_be_used_is_named_and_nothing_is_sent(tmp_path, port, text, reasons):
    with s3.Proxy(port) as proxy:
        env = with_config(tmp_path, proxy.port, f"[profile job]\n{text}\n", AWS_PROFILE="job")
        reason = refusal("inspect", "s3://runs/settings", env=env)
    assert all(part in reason for part in reasons) and "hunter2" not in reason
    assert proxy.requests == []


def test_keys_in_variables_come_before_any_source_of_the_profile(tmp_path, port, demo):
    keys = {"AWS_ACCESS_KEY_ID": s3.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": s3.SECRET_KEY}
    run("inspect", demo, env=with_config(tmp_path, port, "[default]\nrole_arn = arn", **keys))


class Tokens:
    """Real temporary credentials, which the test's proxy lets expire after a few seconds."""

    def __init__(self, port, seconds):
        self.port, self.seconds, self.expiries, self.refused = port, seconds, {}, 0

    def issue(self):
        role = {"RoleArn": "arn:aws:iam::123456789012:role/job", "RoleSessionName": "job"}
        made = s3.client(self.port, "sts").assume_role(**role)["Credentials"]
        self.expiries[made["SessionToken"]] = expiry = time.time() + self.seconds
        zone = datetime.timezone(datetime.timedelta(hours=-5, minutes=-30))
        return made | {"Expiration": datetime.datetime.fromtimestamp(expiry, zone).isoformat()}

    def judge(self, request):
        if time.time() > self.expiries[s3.header(request, "x-amz-security-token")]:
            self.refused += 1
            return s3.error(400, "ExpiredToken")


@contextlib.contextmanager
def source_of(kind, tokens, folder, port):
    """The environment in which shardkit gets `tokens` from one kind of source."""
    (folder / "token").write_text("a+secret\n")

    def as_sts(headers, body):
        form = urllib.parse.parse_qs(body.decode())
        if (form["WebIdentityToken"], form["RoleArn"]) != (["a+secret"], ["arn:job"]):
            return (
                400,
                "<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>",
            )
        text = "".join(f"<{name}>{value}</{name}>" for name, value in tokens.issue().items())
        for name in (
            "Credentials",
            "AssumeRoleWithWebIdentityResult",
            "AssumeRoleWithWebIdentityResponse",
        ):
            text = f"<{name}>{text}</{name}>"
        return 200, text

    def as_json(headers, body):
        if kind == "container" and headers["authorization"] != "a+secret":
            return 401, ""
        made = tokens.issue()
        return 200, json.dumps(made | {"Token": made["SessionToken"], "Version": 1})

    with serving(as_sts if kind == "web identity" else as_json) as url:
        (folder / "a script.py").write_text(
            f"import urllib.request\nprint(urllib.request.urlopen('{url}').read().decode())"
        )
        command = f'/usr/bin/env -i {sys.executable} -S "{folder}/a script.py"'
        variables = {
            "process": {},
            "web identity": {
                "AWS_WEB_IDENTITY_TOKEN_FILE": str(folder / "token"),
                "AWS_ROLE_ARN": "arn:job",
                "AWS_ENDPOINT_URL_STS": url,
            },
            "container": {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": url,
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(folder / "token"),
            },
        }
        text = f"[default]\ncredential_process = {command}\n" if kind == "process" else ""
        yield with_config(folder, port, text, **variables[kind])


@s3.needs_minio
@pytest.mark.parametrize("kind", ["process", "web identity", "container"])
def test_a_job_outlives_its_first_token(tmp_path, port, key, kind):
    tokens = Tokens(port, seconds=4)

    def slowly(request):
        verdict = tokens.judge(request)
        if s3.is_part(request):
            time.sleep(0.6)
        return verdict

    run("reshard", DEMO, tmp_path / "out", "--world-size", 7)
    with s3.Proxy(port, slowly) as proxy, source_of(kind, tokens, tmp_path, proxy.port) as env:
        run("reshard", DEMO, f"s3://runs/{key}", "--world-size", 7, "--threads", 1, env=env)
    assert time.time() > min(tokens.expiries.values()) and tokens.refused == 0
    assert s3.snapshot(port, key) == snapshot(tmp_path / "out")


@s3.needs_minio
def test_a_token_that_is_withdrawn_early_is_replaced(tmp_path, port, demo):
    tokens = Tokens(port, seconds=3600)

    def withdraw_the_first(request):
        tokens.expiries[next(iter(tokens.expiries))] = 0
        return tokens.judge(request)

    with s3.Proxy(port, withdraw_the_first) as proxy:
        with source_of("container", tokens, tmp_path, proxy.port) as env:
            run("inspect", demo, env=env)
    assert (len(tokens.expiries), tokens.refused) == (2, 1)


@pytest.mark.parametrize(
    "kind, reason", [("web identity", "InvalidIdentityToken"), ("container", "401")]
)
def test_a_source_that_refuses_is_no_reason_to_go_anonymously(tmp_path, port, kind, reason):
    with s3.Proxy(port) as proxy, source_of(kind, None, tmp_path, proxy.port) as env:
        (tmp_path / "token").write_text("hunter2")
        printed = refusal("inspect", "s3://runs/settings", env=env)
    assert reason in printed and "hunter2" not in printed and proxy.requests == []


@s3.needs_minio
def test_a_job_outlives_a_restart_of_its_server(tmp_path, large):
    run("reshard", large, tmp_path / "out", "--world-size", 2)
    (tmp_path / "server").mkdir()
    third_part = threading.Event()

    def watch(request):
        if "partNumber=3" in request:
            third_part.set()

    with s3.Server(tmp_path / "server") as server, s3.Proxy(server.port, watch) as proxy:
        command = [
            SHARDKIT,
            "reshard",
            large,
            "s3://runs/out",
            "--world-size",
            "2",
            "--threads",
            "2",
        ]
        job = subprocess.Popen(command, env=s3.environment(proxy.port))
        assert third_part.wait(60)
        server.stop()
        time.sleep(1)
        assert job.poll() is None
        server.start()
        assert job.wait(120) == 0
        assert s3.snapshot(server.port, "out") == snapshot(tmp_path / "out")
