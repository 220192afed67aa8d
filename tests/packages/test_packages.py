"""What `./dev package` makes, installed as users install it. `./dev test-packages` runs these."""

import json
import os
import shutil
import subprocess
import sys
import tarfile

import checkpoints
import pytest
import s3
import torch
from harness import DEMO, ROOT

pytestmark = pytest.mark.packages

# Debian's main mirrors have no older one. Its glibc is 2.31.
OLDEST_DEBIAN = "bullseye"


def shell(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == status, f"{words}: {done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def package(pattern):
    (file,) = (ROOT / "build/packages").glob(pattern)
    return file


def pip_install(folder, *what):
    """Returns the program, in a new virtual environment."""
    shell(sys.executable, "-m", "venv", folder)
    shell(folder / "bin/pip", "install", *what, cwd=folder)
    return folder / "bin/shardkit"


def bare_root(folder, release):
    shell("debootstrap", "--variant=minbase", release, folder)
    shutil.copytree(DEMO, folder / "in")
    return folder


def in_root(root, *words, **options):
    return shell(shutil.which("chroot"), root, *words, **options)


def assert_is_the_demo_on_three_ranks(folder):
    assert len(list(folder.glob("*.distcp"))) == 3
    found, wanted = checkpoints.load(folder), checkpoints.load(DEMO)
    assert found.keys() == wanted.keys()
    tensors = {key: value for key, value in wanted.items() if torch.is_tensor(value)}
    torch.testing.assert_close({key: found[key] for key in tensors}, tensors, rtol=0, atol=0)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return pip_install(tmp_path_factory.mktemp("venv"), "--no-index", package("*.whl"))


@pytest.fixture(scope="module")
def old_root(tmp_path_factory, program):
    root = bare_root(tmp_path_factory.mktemp("root"), OLDEST_DEBIAN)
    shutil.copy(program, root / "shardkit")
    return root


def test_the_wheel_reshards_from_a_folder_and_from_a_bucket(tmp_path, program):
    shell(program, "reshard", DEMO, tmp_path / "out", "--world-size", 3)
    assert_is_the_demo_on_three_ranks(tmp_path / "out")
    with s3.server(tmp_path / "server") as port:
        words = "reshard", s3.upload(port, DEMO, "demo"), tmp_path / "fetched", "--world-size", 3
        shell(program, *words, env=s3.environment(port))
    assert_is_the_demo_on_three_ranks(tmp_path / "fetched")
    assert (program.parents[1] / "share/man/man1/shardkit-reshard.1").exists()


def test_the_wheel_needs_no_more_than_its_tag_says(program):
    wheel = package("*-py3-none-manylinux_2_28_x86_64.whl")
    found = json.loads(shell(os.environ["SHARDKIT_AUDITWHEEL"], "show", "--json", wheel))
    assert found["overall_tag"] == "manylinux_2_28_x86_64" and not found["external_libs"]
    assert "PATH" not in shell("readelf", "--dynamic", program)
    assert os.fsencode(ROOT) not in program.read_bytes()


def test_the_tarball_holds_the_same_program(program):
    with tarfile.open(package("*.tar.gz")) as tarball:
        (member,) = (one for one in tarball if one.name.endswith("/bin/shardkit"))
        assert member.mode & 0o111 == 0o111
        assert tarball.extractfile(member).read() == program.read_bytes()


def test_the_program_runs_in_a_bare_root(old_root):
    in_root(old_root, "/shardkit", "reshard", "/in", "/out", "--world-size", 3)
    assert_is_the_demo_on_three_ranks(old_root / "out")


def test_it_trusts_the_certificates_of_the_system_and_no_others(tmp_path, old_root):
    with s3.Server(tmp_path) as server:
        words = "/shardkit", "validate", s3.upload(server.port, DEMO, "demo"), "--deep"
        certificate = server.restart_with_tls()
        env = s3.environment(server.port) | {"AWS_ENDPOINT_URL": f"https://localhost:{server.port}"}
        assert "CERT" in in_root(old_root, *words, env=env, status=2).upper()
        debian, red_hat = "etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt"
        for store in old_root / debian, old_root / red_hat:
            store.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(certificate, store)
            assert "(read every byte)" in in_root(old_root, *words, env=env)
            store.unlink()


def test_the_deb_installs_in_a_bare_debian_12(tmp_path):
    root = bare_root(tmp_path / "root", "bookworm")
    shutil.copy(package("*.deb"), root / "shardkit.deb")
    in_root(root, "apt-get", "install", "-y", "--no-install-recommends", "/shardkit.deb")
    in_root(root, "shardkit", "reshard", "/in", "/out", "--world-size", 3)
    assert_is_the_demo_on_three_ranks(root / "out")


def test_pip_builds_the_last_commit(tmp_path):
    built = pip_install(tmp_path / "venv", f"git+file://{ROOT}")
    shell(built, "reshard", DEMO, tmp_path / "out", "--world-size", 3)
    assert_is_the_demo_on_three_ranks(tmp_path / "out")
