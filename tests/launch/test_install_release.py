"""llama.cpp's release archives, from a host on loopback; and what an install without a kind falls back on."""

import json
import re
import signal
import socket
import subprocess
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import MtptuneError
from mtptune.launch.builds import install as installer
from mtptune.launch.builds import recipes, releases
from mtptune.launch.builds.archives import unpack
from mtptune.launch.builds.install_backend import Toolkit
from mtptune.launch.builds.registry import add_engine, find_engine
from mtptune.probe.profile import Gpu, Profile
from tests.support.fake_server import write_fake_server
from tests.support.releases import link_to, running_release_host, tar_of
from tests.support.sweeps import start, wait_for

TARS = [
    "macos-arm64",
    "macos-x64",
    "ubuntu-x64",
    "ubuntu-arm64",
    "ubuntu-s390x",
    "ubuntu-26.04-s390x",
    "ubuntu-vulkan-x64",
    "ubuntu-vulkan-arm64",
    "ubuntu-cuda-13.5-x64",
    "ubuntu-cuda-12.8-x64",
    "ubuntu-cuda-13.5-arm64",
    "ubuntu-rocm-10.0-x64",
    "ubuntu-sycl-fp16-x64",
    "ubuntu-openvino-2026.4.1-x64",
    "android-arm64",
]
ZIPS = [
    "win-cpu-x64",
    "win-cpu-arm64",
    "win-cuda-13.5-x64",
    "win-cuda-12.4-x64",
    "win-vulkan-x64",
    "win-rocm-10.0-x64",
]
NAMES = [
    *(f"llama-b100-bin-{name}.tar.gz" for name in TARS),
    *(f"cudart-llama-b100-bin-{name}.tar.gz" for name in TARS if "cuda" in name),
    *(f"llama-b100-bin-{name}.zip" for name in ZIPS),
    *(f"cudart-llama-bin-{name}.zip" for name in ZIPS if "cuda" in name),
    "llama-b100-ui.tar.gz",
]
AMD = Gpu(vendor="amd")


def nvidia(driver):
    return Gpu(vendor="nvidia", driver=driver)


@pytest.fixture
def host(monkeypatch):
    with running_release_host() as running:
        monkeypatch.setenv("MTPTUNE_RELEASES_URL", f"{running.url}/releases")
        yield running


@pytest.fixture
def machine(monkeypatch):
    def have(system="linux", architecture="x86_64"):
        named = SimpleNamespace(machine=lambda: architecture, system=system.capitalize)
        monkeypatch.setattr(releases, "sys", SimpleNamespace(platform=system))
        monkeypatch.setattr(releases, "platform", named)

    monkeypatch.setattr(installer, "probe_machine", lambda **_: Profile())
    have()
    return have


@pytest.fixture
def publish(host, machine, tmp_path):
    """Publish a build of the scripted server, which finds its script beside it."""

    def publish(tag, extra=()):
        folder = write_fake_server(tmp_path / tag / "llama-server", family="mainline").parent
        members = {f"llama-{tag}/{path.name}": path for path in folder.iterdir()}
        return host.publish(tag, {f"llama-{tag}-bin-ubuntu-x64.tar.gz": tar_of(members | dict(extra))})[0]

    return publish


def state(home):
    registry = home / "engines.json"
    folders = sorted(path.name for path in home.glob("engines/*") if path.is_dir())
    return registry.read_text() if registry.exists() else None, folders


@pytest.mark.parametrize(
    ("system", "architecture", "gpus", "backend", "has_rocm", "archives"),
    [
        ("linux", "x86_64", [], "auto", False, ["ubuntu-x64"]),
        ("linux", "aarch64", [], "auto", False, ["ubuntu-arm64"]),
        ("linux", "s390x", [], "auto", False, ["ubuntu-s390x"]),
        ("linux", "x86_64", [nvidia("590.44")], "auto", False, ["ubuntu-cuda-12.8-x64"] * 2),
        ("linux", "x86_64", [nvidia("470.256")], "auto", False, ["ubuntu-vulkan-x64"]),
        ("linux", "aarch64", [nvidia("580.95")], "auto", False, ["ubuntu-cuda-13.5-arm64"] * 2),
        ("linux", "x86_64", [nvidia(None)], "cpu", False, ["ubuntu-x64"]),
        ("linux", "x86_64", [AMD], "auto", True, ["ubuntu-rocm-10.0-x64"]),
        ("linux", "x86_64", [AMD], "auto", False, ["ubuntu-vulkan-x64"]),
        ("linux", "x86_64", [], "vulkan", False, ["ubuntu-vulkan-x64"]),
        ("darwin", "arm64", [Gpu(vendor="apple")], "auto", False, ["macos-arm64"]),
        ("win32", "AMD64", [], "auto", False, ["win-cpu-x64"]),
        ("win32", "AMD64", [nvidia("572.16")], "auto", False, ["win-cuda-12.4-x64"] * 2),
        ("win32", "ARM64", [AMD], "auto", False, ["win-cpu-arm64"]),
    ],
)
def test_the_archive_suits_the_system_and_the_cards(
    host, machine, monkeypatch, system, architecture, gpus, backend, has_rocm, archives
):
    host.publish("b100", dict.fromkeys(NAMES, b""))
    machine(system, architecture)
    monkeypatch.setattr(Toolkit, "find", lambda _: "hipconfig" if has_rocm else None)
    found = releases.find_release(None, backend, gpus)
    assert [re.search(r"bin-(.*?)\.(tar|zip)", asset.name)[1] for asset in found.assets] == archives
    assert [asset.name.startswith("cudart") for asset in found.assets] == [False, True][: len(archives)]


@pytest.mark.parametrize(("architecture", "backend"), [("aarch64", "rocm"), ("riscv64", "auto")])
def test_a_missing_archive_is_not_replaced_by_another_kind(host, machine, architecture, backend):
    host.publish("b100", dict.fromkeys(NAMES, b""))
    machine("linux", architecture)
    with pytest.raises(MtptuneError, match=f"archive for Linux on {architecture}"):
        releases.find_release(None, backend, [])


def test_a_numbered_version_and_a_build_that_is_still_uploading_are_passed_over(host, machine):
    host.publish("b100", dict.fromkeys(NAMES, b""))
    host.publish("b101", {"llama-b101-bin-macos-arm64.tar.gz": b""})
    host.publish("v1.0.0", {"nightly-tag.txt": b""})
    assert releases.find_release(None, "auto", []).build == "b100"


def test_a_real_build_in_upstreams_layout_is_installed_and_answers(
    cli, host, machine, portable_path, mtp_model, home, tmp_path, monkeypatch
):
    """Upstream keeps programs and libraries in one folder, with links for the libraries' names."""
    prefix = portable_path.parents[1]
    linked = subprocess.run(["ldd", portable_path], capture_output=True, text=True, check=True).stdout
    server = tmp_path / "llama-server"
    server.write_bytes(portable_path.read_bytes().replace(b"$ORIGIN/../lib", b"$ORIGIN/./././"))
    server.chmod(0o755)
    members = {"llama-b9222": prefix, "llama-b9222/llama-server": server}
    for name, path in re.findall(rf"(\S+) => ({re.escape(str(prefix))}\S+)", linked):
        real = Path(path).resolve()
        members |= {f"llama-b9222/{name}": link_to(real.name)} | {f"llama-b9222/{real.name}": real}
    host.publish("b9222", {"llama-b9222-bin-ubuntu-x64.tar.gz": tar_of(members)})
    done = cli("engines", "install", "--json")
    assert (done.code, done.json["name"], done.json["dialect"]) == (0, "release", "mainline-9222"), done.err
    assert (home / "engines/release-b9222-cpu/bin/libllama.so.0").is_symlink()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(prefix / "lib"))  # for the parts of MKL that it opens later
    ran = cli("check", f"llama-server -m {mtp_model} -c 256 -t 1", "--engine", "release", "--run")
    assert ran.code == 0, ran.out + ran.err


@pytest.mark.slow
def test_an_upgrade_keeps_the_earlier_build_where_runs_and_exports_expect_it(cli, host, publish):
    publish("b100")
    first = cli("engines", "install", "--json").json
    assert "llama.cpp's own build" in first["why"]
    assert cli("engines", "install", "release", "--json").json["path"] == first["path"]
    assert len(host.fetched) == 1

    publish("b101")
    second = cli("engines", "install", "--json").json
    listed = cli("engines", "--json").json
    paths = {engine["name"]: engine["path"] for engine in listed["engines"]}
    assert paths == {"release-b100-cpu": first["path"], "release": second["path"]}
    assert listed["default"] == "release"

    assert cli("engines", "install", "release", "--build", "100", "--json").json["path"] == first["path"]
    assert len(host.fetched) == 2
    assert cli("engines", "remove", "release-b101-cpu", "--json").json["deleted"]
    assert (Path(first["path"]).exists(), Path(second["path"]).exists()) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "extra", "cause"),
    [
        ({"digest": f"sha256:{'0' * 64}"}, {}, "does not match its published digest"),
        ({"digest": None}, {}, "without a digest"),
        ({"browser_download_url": "http://127.0.0.1:1/x"}, {}, "Cannot reach 127.0.0.1:1"),
        ({}, {"llama-b101/../../../../escaped": Path(__file__)}, "not a plain file inside"),
        ({}, {"llama-b101/llama-server": Path(__file__)}, "does not run"),
    ],
)
def test_a_failed_upgrade_changes_nothing(cli, publish, home, spoil, extra, cause):
    publish("b100")
    cli("engines", "install", "release")
    before = state(home)
    publish("b101", extra).update(spoil)
    failed = cli("engines", "install", "release")
    assert (failed.code, cause in failed.err, state(home)) == (1, True, before), failed.err
    assert not list(home.rglob("escaped"))

    kept = cli("engines", "install", "--json").json
    assert (kept["name"], cause in kept["findings"][-1]["message"], state(home)) == ("release", True, before)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_download_changes_nothing(cli, host, publish, home, how):
    publish("b100")
    cli("engines", "install", "release")
    before = state(home)
    publish("b101")
    host.goes_on.clear()
    with start("engines", "install", "--backend", "cpu") as process:
        wait_for(lambda: len(host.fetched) == 2)
        process.send_signal(how)
    assert process.returncode != 0
    assert state(home)[0] == before[0]
    assert "b100" in str(find_engine("release").path)
    host.goes_on.set()
    assert cli("engines", "install").code == 0
    assert state(home)[1] == ["release-b100-cpu", "release-b101-cpu"]


@pytest.mark.parametrize("build", ["latest", "b1/../x", "b999"])
def test_a_build_that_does_not_exist_is_bad_input(cli, host, build):
    assert cli("engines", "install", "release", "--build", build).code == 2


@pytest.mark.slow
def test_a_build_that_the_user_calls_release_is_left_alone(cli, publish, tmp_path):
    publish("b100")
    own = add_engine("release", write_fake_server(tmp_path / "own/llama-server")).path
    assert cli("engines", "install", "release").code == 2
    assert find_engine("release").path == own
    assert cli("engines", "remove", "release", "--json").json["deleted"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("has_compiler", "kind"), [(True, "quick"), (False, "portable")])
@pytest.mark.parametrize("trouble", ["silent", "rate limit"])
def test_without_the_release_host_the_registries_serve(cli, host, monkeypatch, has_compiler, kind, trouble):
    def scripted(isa):
        return lambda _, at: write_fake_server(at.prefix / "bin/llama-server", family="mainline", isa=isa)

    monkeypatch.setattr(recipes, "portable", scripted([]))
    if has_compiler:
        monkeypatch.setattr(recipes, "quick", scripted(["avx2"]))
    else:
        monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(releases, "ANSWER_S", 0.2)
    host.status = 403
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if trouble == "silent":
            monkeypatch.setenv("MTPTUNE_RELEASES_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        done = cli("engines", "install", "--json").json
    said = json.dumps(done["findings"])
    assert done["name"] == kind
    assert ("timed out" if trouble == "silent" else "403") in said
    assert ("needs a C++ compiler" in said) == (not has_compiler)


@pytest.mark.parametrize(
    "members",
    [
        {"/absolute": tarfile.TarInfo()},
        {"top/up": link_to(".."), "top/up/file": tarfile.TarInfo()},
        {"top/link": link_to("/etc/passwd")},
        {"top/hard": link_to("top/other", tarfile.LNKTYPE)},
        {"top/pipe": link_to("", tarfile.FIFOTYPE)},
    ],
)
def test_only_plain_files_and_links_beside_them_are_unpacked(tmp_path, members):
    (tmp_path / "a.tar.gz").write_bytes(tar_of(members))
    with pytest.raises(MtptuneError, match="not a plain file"):
        unpack(tmp_path / "a.tar.gz", tmp_path / "out/bin")
    assert list((tmp_path / "out").rglob("*")) == [tmp_path / "out/bin"]


def test_a_zip_file_keeps_its_folders(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr("llama-server.exe", "program")
        zipped.writestr("rocblas/library/kernel.dat", "kernel")
    unpack(tmp_path / "a.zip", tmp_path / "bin")
    assert (tmp_path / "bin/rocblas/library/kernel.dat").read_text() == "kernel"


PATHS = st.lists(st.sampled_from(["top", "a", "b", "..", ".", "", "C:", "a\\.."]), min_size=1, max_size=4)


@given(st.lists(st.tuples(PATHS, st.none() | PATHS), max_size=4))
def test_no_archive_reaches_outside_its_folder(tmp_path_factory, entries):
    root = tmp_path_factory.mktemp("unpack")
    members = {
        "/".join(name) or "x": link_to("/".join(to)) if to else tarfile.TarInfo() for name, to in entries
    }
    (root / "a.tar.gz").write_bytes(tar_of(members))
    folder = root / "1/2/3/4/bin"
    try:
        unpack(root / "a.tar.gz", folder)
    except (MtptuneError, OSError):
        assert members
    outside = [
        path for path in root.rglob("*") if not path.is_relative_to(folder) and path not in folder.parents
    ]
    assert outside == [root / "a.tar.gz"]
    assert all(path.readlink().parent == Path() for path in folder.rglob("*") if path.is_symlink())
