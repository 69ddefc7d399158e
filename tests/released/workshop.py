"""The files that a release's runs were measured with, and moving those runs to another place and machine."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.support.fake_server import write_fake_server
from tests.support.machines import dmidecode_text, linux_files, write_files

RECORDED_IN = "/tmp/mtptune-released"
SERVERS = {"ik": "ik/llama-server", "mainline": "home/builds/mainline/llama-server"}
RULES = [
    {"when": ["--spec-type"], "do": {"speed": 1.5}},
    {"when": ["-rtr"], "do": {"speed": 1.2}},
    {"when": ["-ub", "384"], "do": "oom_at_load"},
]
_NAMED_BY_DATA = {"settings", "reasons", "env", "environment", "by_workload"}


def furnish(root, release):
    """The builds, the models, the user's files and a made-up machine's system files, under `root`."""
    shutil.copytree(release / "files", root, dirs_exist_ok=True)
    for family, path in SERVERS.items():
        write_fake_server(root / path, family=family, rules=RULES)
    for header in root.glob("*.header"):  # NAME.SIZE.header: the weights are zeros
        name, size, _ = header.name.split(".")
        os.truncate(header.rename(root / f"{name}.gguf"), int(size))
    write_files(root / "machine", linux_files(cores=4, smt=1))
    (root / "dimms.txt").write_text(dmidecode_text("*DIMM_A1, *DIMM_B1, *DIMM_C1, *DIMM_D1"))


def words(command, root):
    """A recorded command's arguments, for the files under `root`."""
    return [word.replace(RECORDED_IN, str(root)) for word in shlex.split(command)]


def rows(folder):
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def key_paths(data, path=""):
    """Such as `best.argv` and `findings[].id`. A `*` stands for keys that are data."""
    if isinstance(data, list):
        return {found for item in data for found in key_paths(item, f"{path}[]")}
    paths = set()
    for key, value in data.items() if isinstance(data, dict) else ():
        own = f"{path}.{'*' if path.rpartition('.')[2] in _NAMED_BY_DATA else key}".lstrip(".")
        paths |= key_paths(value, own) | (set() if own.endswith("*") else {own})
    return paths


def relocate(folder, root, machine):
    """Make a run look as if its release had written it with the files under `root`, on this machine.

    Ids and fingerprints are worked out as the release did, not by today's code: if today's code
    disagrees, a user's run would not resume either.
    """
    names = {RECORDED_IN: str(root)}
    for row in rows(folder):
        if row["config"] == _config_id(row["argv"], row["env"]):
            moved = [word.replace(RECORDED_IN, str(root)) for word in row["argv"]]
            names[row["config"]] = _config_id(moved, row["env"])
    header = json.loads((folder / "run.json").read_text())
    for engine in header["engines"]:
        names[engine["fingerprint"]] = _build_fingerprint(engine["path"].replace(RECORDED_IN, str(root)))

    _pass_for(header["profile"], machine)
    (folder / "run.json").write_text(json.dumps(header))
    pattern = re.compile("|".join(map(re.escape, names)))
    for file in folder.iterdir():
        file.write_text(pattern.sub(lambda found: names[found[0]], file.read_text()))


def _pass_for(profile, machine):
    """A resumed run plans with its stored profile, so change only what is compared with the machine."""
    profile["cpu"] = {"usable_cores": profile["cpu"]["usable_cores"]}  # an unknown fact is no change
    profile["memory"] |= {key: machine["memory"][key] for key in ("total_gib", "installed_gib", "limit_gib")}
    profile["numa"] += [{"id": number, "cpus": []} for number in range(1, len(machine["numa"]))]
    profile["gpus"] = machine["gpus"]


def _config_id(argv, env):
    line = " ".join([*(f"{name}={shlex.quote(value)}" for name, value in env.items()), shlex.join(argv)])
    return "c" + _sha256(ascii((line, [])).encode())[:8]


def _build_fingerprint(path):
    said = subprocess.run([path, "--version"], capture_output=True, text=True, check=True).stderr.strip()
    return _sha256(f"{_sha256(Path(path).read_bytes())}\0{said}".encode())[:16]


def _sha256(data):
    return hashlib.sha256(data).hexdigest()
