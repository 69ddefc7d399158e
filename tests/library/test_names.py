"""Models by name: on this machine, and on a hub."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtptune.core.errors import MtptuneError
from mtptune.core.progress import silent
from mtptune.flags.capabilities import of_dialect
from mtptune.library import download
from mtptune.library.drafters import find_drafters
from mtptune.library.find import find_model
from mtptune.library.names import Name, file_for, parse_name, tag_of
from mtptune.model.reader import read_model
from tests.support.blank_models import LLAMA, write_blank
from tests.support.fake_server import write_fake_server
from tests.support.gguf_files import model_parts, write_gguf, write_model, write_split
from tests.support.hub import COMMIT
from tests.support.sweeps import QUICK

PLAN = ("--engine", "ik", "--profile", "xeon-e5-2680v4", "--json")
FILES = [
    "BF16/m-BF16-00002-of-00002.gguf",
    "BF16/m-BF16-00001-of-00002.gguf",
    "mmproj-F16.gguf",
    "mtp-m-Q8_0.gguf",
    "m-MTP-Q8_0.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.Q4_K_M.gguf",
    "m-UD-Q6_K.gguf",
    "m-Q6_K.gguf",
    "imatrix.gguf",
]


def placed(path, **shape):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_model(path, **shape)


def write_head(path, **shape):
    metadata, tensors = model_parts(mtp=1, **shape)
    return write_gguf(
        path,
        metadata,
        [row for row in tensors if not row[0].startswith(tuple(f"blk.{n}." for n in range(4)))],
    )


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("org/repo:Q4_K_M", Name("org/repo", "Q4_K_M")),
        ("hf.co/org/repo:ud-q4_k_xl", Name("org/repo", "ud-q4_k_xl")),
        ("https://huggingface.co/org/repo/tree/main", Name("org/repo")),
        (
            "https:/huggingface.co/org/repo/resolve/main/a/m%2Bx.gguf?download=true",
            Name("org/repo", file="a/m+x.gguf"),
        ),
        ("llama3.2:3b", Name("llama3.2", "3b")),
        ("models/m.gguf", None),
        ("/srv/m", None),
        ("../org/repo", None),
    ],
)
def test_names_are_read_as_people_write_them(text, name):
    assert parse_name(text) == name


@given(st.text("ab/:.-_ \\%?", max_size=20))
def test_a_name_never_leads_out_of_a_folder(text):
    name = parse_name(text)
    assert name is None or (parse_name(str(name)) == name and not {"..", ""} & set(name.repo.split("/")))


@pytest.mark.parametrize(
    ("tag", "file"),
    [(None, "m.Q4_K_M.gguf"), ("bf16", FILES[1]), ("F16", None), ("Q8_0", "m-MTP-Q8_0.gguf"), ("Q4_K", None),
     ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"), ("Q6_K", "m-Q6_K.gguf"), ("UD-Q6_K", "m-UD-Q6_K.gguf")],
)  # fmt: skip
def test_a_tag_picks_the_file_that_llama_cpp_would(tag, file):
    assert file_for(Name("o/r", tag), FILES) == file
    assert file is None or file_for(Name("o/r", tag_of(file)), FILES) == file


@pytest.mark.parametrize(
    ("store", "path"),
    [
        ("HF_HUB_CACHE", "models--Org--Repo/snapshots/abc/Q8_0/m-Q8_0.gguf"),
        ("LLAMA_CACHE", "models--Org--Repo/snapshots/abc/m-Q8_0.gguf"),
        ("LLAMA_CACHE", "Org_Repo_m-Q8_0.gguf"),
        ("LMSTUDIO_HOME", "models/Org/Repo/m-Q8_0.gguf"),
    ],
)
def test_a_cached_model_is_found_without_the_network(cli, stores, hub, store, path):
    file = placed(stores[store] / path)
    assert str(file) in cli("flags", "org/repo:q8_0", *PLAN).json["argv"]
    assert hub.sent_bytes == 0


@pytest.mark.parametrize(
    ("manifest", "name"),
    [
        ("registry.ollama.ai/library/tiny/latest", "tiny"),
        ("registry.ollama.ai/library/tiny/1.5b", "tiny:1.5b"),
        ("registry.ollama.ai/me/tiny/7b", "me/tiny:7b"),
        ("hf.co/org/repo/Q8_0", "hf.co/org/repo:Q8_0"),
    ],
)
def test_an_ollama_name_leads_to_its_blob(cli, stores, manifest, name):
    blob, path = (
        placed(stores["OLLAMA_MODELS"] / "blobs/sha256-ab"),
        stores["OLLAMA_MODELS"] / "manifests" / manifest,
    )
    path.parent.mkdir(parents=True)
    kinds = {"template": "sha256:cd", "model": "sha256:ab"}
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": d} for kind, d in kinds.items()]
    path.write_text(json.dumps({"layers": layers}))
    path.with_name("broken").write_text("[")
    assert str(blob) in cli("flags", name, *PLAN).json["argv"]


def test_a_remote_header_gives_the_plan_that_the_file_would(cli, hub, tmp_path):
    file = write_blank(tmp_path / "m.gguf", **LLAMA)
    hub.repos["org/repo"] = {"m-Q4_K_M.gguf": file}
    remote, local = (cli("flags", given, *PLAN).json for given in ("org/repo", file))
    assert (remote["memory"], remote["settings"]) == (local["memory"], local["settings"])
    assert remote["findings"][0]["id"] == "model-not-downloaded"
    assert hub.sent_bytes < 5e6 < 1e9 < file.stat().st_size
    hub.is_limited = True
    assert cli("estimate", "org/repo", *PLAN).code == 0
    checked = cli("check", "llama-server -hf org/repo:Q4_K_M -c 4096 -ot exps=CPU", "--json").json
    assert "model-not-downloaded" in [finding["id"] for finding in checked["findings"]]


def test_a_shared_vocabulary_is_fetched_once_and_another_is_not_mistaken_for_it(cli, hub, tmp_path):
    shapes = {"Q4_K": {}, "Q8_0": {}, "Q6_K": {}, "Q5_K": {"vocab": 128000}}
    files = {
        f"m-{q}.gguf": write_blank(tmp_path / q, **LLAMA | {"quant": q} | more) for q, more in shapes.items()
    }
    hub.repos["org/repo"] = files
    assert len(cli("choose", "org/repo", "--cache-types", "f16", *PLAN).json["candidates"]) == 4
    assert sum(start < 500_000 < last for start, last in hub.ranges) <= 3
    for quant in shapes:
        remote, local = find_model(f"org/repo:{quant}"), read_model(tmp_path / quant)
        assert (remote.tokens, remote.tensors) == (local.tokens, local.tensors)


@pytest.mark.parametrize(
    ("name", "fault", "code", "words"),
    [
        ("org/repo:Q8_1", {}, 2, "has no Q8_1. The nearest are Q8_0"),
        ("other/repo:Q8_0", {}, 2, "was not found.*Near it: org/repo"),
        ("org/repo:Q8_0", {"gated": {"org/repo"}}, 2, "is gated.*HF_TOKEN"),
        ("org/repo:Q8_0", {"is_limited": True}, 1, "rate limit.*42 s"),
        ("org/repo:Q8_0", {"takes_ranges": False}, 1, "only whole files"),
        ("org/weights", {}, 2, "holds no GGUF model"),
        ("nothing:7b", {}, 2, "no such file, and no model of that name"),
    ],
)
def test_each_refusal_has_its_own_message(hub, tmp_path, name, fault, code, words):
    hub.repos = {"org/repo": {"m-Q8_0.gguf": write_model(tmp_path / "m.gguf")}, "org/weights": {}}
    vars(hub).update(fault)
    with pytest.raises(MtptuneError, match=words) as raised:
        find_model(name)
    assert raised.value.exit_code == code


def test_offline_the_quantisations_that_are_here_are_listed(cli, hub, stores):
    placed(stores["LMSTUDIO_HOME"] / "models/org/repo/m-Q8_0.gguf")
    hub.shutdown()
    hub.server_close()
    outcome = cli("flags", "org/repo:Q4_K_M")
    assert outcome.code == 1 and "offline" in outcome.err and "Here: org/repo:Q8_0" in outcome.err


def test_a_stopped_download_carries_on_and_split_files_count_as_one(hub, tmp_path, stores, monkeypatch):
    monkeypatch.setattr(download, "RETRY_WAIT_S", 0)
    parts = write_split(tmp_path, 3)
    hub.repos["org/repo"] = {f"Q8_0/{part.name}": part for part in parts}
    files = download.missing_files([find_model("org/repo:Q8_0")])
    hub.stops_at = 500_000
    with pytest.raises(MtptuneError, match="carries on"):
        download.download(files, silent)
    hub.stops_at, hub.sent_bytes = None, 0
    download.download(files, silent)
    assert hub.sent_bytes == sum(part.stat().st_size for part in parts[1:]) - 500_000
    here = find_model("org/repo:Q8_0")
    assert not here.remote and here.fingerprint == read_model(parts[0]).fingerprint
    assert (stores["HF_HUB_CACHE"] / "models--org--repo/refs/main").read_text() == COMMIT


def test_a_damaged_download_is_not_kept(hub, tmp_path):
    hub.repos["org/repo"] = {"m.gguf": (file := write_model(tmp_path / "m.gguf"))}
    files = download.missing_files([find_model("org/repo")])
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.raises(MtptuneError, match="checksum"):
        download.download(files, silent)
    assert download.bytes_to_fetch(files) == file.stat().st_size


@pytest.mark.slow
def test_nothing_is_downloaded_without_consent(cli, hub, tmp_path, stores):
    hub.repos["org/repo"] = {"m-Q8_0.gguf": write_model(tmp_path / "m.gguf")}
    server = write_fake_server(tmp_path / "build/llama-server")
    bench = ("bench", f"{server} -hf org/repo:Q8_0 -c 1024", *QUICK[:4], "--rounds", 1, "--json")
    sweep = ("sweep", "org/repo:Q8_0", "--engine", server, "-o", tmp_path / "run")
    assert cli(*sweep, "--dry-run").code == 0
    for args in (bench, sweep, ("launch", "org/repo:Q8_0", "--engine", server)):
        refused = cli(*args)
        assert refused.code == 2 and "MiB" in refused.err and "--yes" in refused.err
    assert not stores["HF_HUB_CACHE"].exists() and not (tmp_path / "run").exists()
    argv = cli(*bench, "--yes").json["baseline"]["argv"]
    assert "-hf" not in argv and argv[argv.index("-m") + 1].endswith(f"{COMMIT}/m-Q8_0.gguf")


def test_drafters_are_found_by_place_and_by_vocabulary(cli, stores, tmp_path):
    model = placed(tmp_path / "big/m.gguf", arch="qwen35", width=512)
    head = write_head(tmp_path / "big/mtp-m.gguf", arch="qwen35", width=512)
    small = placed(stores["LMSTUDIO_HOME"] / "models/a/b/small.gguf", layers=1)
    placed(tmp_path / "big/other-vocabulary.gguf", layers=1, vocab=640)
    placed(tmp_path / "big/m-Q2_K.gguf", arch="qwen35", width=512, quant="Q2_K")
    shutil.copy(head, small.with_name("mtp-for-another-model.gguf"))
    assert [one.path for one in find_drafters(read_model(model), of_dialect("mainline"))] == [head, small]
    head.unlink()
    planned = cli("flags", model, *PLAN).json
    assert planned["drafters"] == [{"draft": str(small), "spec": "draft"}]
    assert {"mtp-head-absent", "drafters-found"} <= {finding["id"] for finding in planned["findings"]}


def test_a_head_in_the_repository_is_named_so_that_draft_takes_it(cli, hub, tmp_path):
    files = write_model(tmp_path / "m", arch="qwen35"), write_head(tmp_path / "h", arch="qwen35")
    hub.repos["org/repo"] = dict(zip(("m-Q8_0.gguf", "mtp-m-Q8_0.gguf"), files, strict=True))
    plan = ("flags", "org/repo", "--engine", "mainline", *PLAN[2:])
    (found,) = cli(*plan).json["drafters"]
    assert cli(*plan, "--draft", found["draft"]).json["settings"]["spec"] == "mtp"


@pytest.mark.slow
def test_a_sweep_tries_what_it_finds_and_resumes_with_the_same(cli, tmp_path):
    model, server = placed(tmp_path / "m/big.gguf", width=512), write_fake_server(tmp_path / "b/llama-server")
    placed(tmp_path / "m/small.gguf", layers=1)
    sweep = ("sweep", model, "--engine", server, "-o", tmp_path / "run", *QUICK, "--budget", "3s", "--json")
    assert "draft" not in str(cli(*sweep, "--dry-run", "--no-draft").json["steps"])
    assert "drafters-found" in [finding["id"] for finding in cli(*sweep).json["findings"]]
    placed(tmp_path / "m/newer.gguf", layers=2)
    assert cli(*sweep).code == 0
