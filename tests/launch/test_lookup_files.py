"""The files of lookups: a measured server never writes the user's, and `check` knows which are read."""

import sys
from pathlib import Path

import pytest

from mtptune.check.readers.shell import parse_command
from mtptune.check.review import review
from mtptune.flags.capabilities import of_dialect
from mtptune.flags.commands.command import Command
from mtptune.flags.setup import Setup
from mtptune.launch.logs.failure import ServerError
from mtptune.launch.server.server import Server

# It logs its cache's path and contents, and then adds to it as the engine does.
WRITER = """
import sys
path = sys.argv[sys.argv.index("-lcd") + 1]
with open(path, "a+") as cache:
    cache.seek(0)
    print(path, cache.read(), sep="\\n")
    cache.write("learnt")
"""


@pytest.mark.parametrize("before", ["mine", None])
def test_each_measured_launch_gets_a_throwaway_copy(tmp_path, before):
    cache, script = tmp_path / "cache.bin", tmp_path / "writer.py"
    script.write_text(WRITER)
    if before:
        cache.write_text(before)
    command = Command(sys.executable, (str(script), "--lookup-cache-dynamic", str(cache)))
    for _ in range(2):
        server = Server(command, of_dialect("mainline"), tmp_path / "log")
        with pytest.raises(ServerError), server:
            pass
        copy, seen = server.log_text().splitlines()
        assert seen == (before or "") and not Path(copy).parent.exists()
    assert (cache.read_text() if cache.exists() else None) == before


def checked(flags, dialect):
    return review(parse_command(f"llama-server -m m {flags}"), Setup(of_dialect(dialect)))


@pytest.mark.parametrize("flag", ["-lcs", "-lcd"])
@pytest.mark.parametrize(
    ("dialect", "spec", "is_read"),
    [("ik", "ngram-cache", False), ("mainline", "ngram-cache", True), ("mainline", "ngram-mod", False)],
)
def test_check_knows_which_servers_read_a_lookup_cache(flag, dialect, spec, is_read):
    assert (checked(f"--spec-type {spec} {flag} c.bin", dialect).flags[-1].verdict != "inert") == is_read


@pytest.mark.parametrize(
    ("name", "exists", "faults"),
    [("x.json", True, set()), ("x.json", False, {"missing"}), ("x.jsonl", True, {"misread"})],
)
def test_check_finds_a_suffix_corpus_that_is_missing_or_misnamed(tmp_path, name, exists, faults):
    if exists:
        (tmp_path / name).write_text("[]")
    ids = {f.id for f in checked(f"--spec-type suffix:suffix_corpus={tmp_path / name}", "ik").findings}
    assert {one.removeprefix("suffix-corpus-") for one in ids if "corpus" in one} == faults
    assert "lookup-ages" in ids
