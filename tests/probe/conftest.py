import pytest

from tests.support.machines import linux_files, write_files


@pytest.fixture
def probe(cli, tmp_path):
    """Probe made-up system files through the command line, and return the JSON."""

    def run(files=None, *, dimms=None, **machine):
        root = write_files(tmp_path / "root", linux_files(**machine) | (files or {}))
        table = ["--dmidecode", write_files(tmp_path, {"dimms.txt": dimms}) / "dimms.txt"] if dimms else []
        outcome = cli("probe", "--root", root, *table, "--json")
        assert outcome.code == 0, outcome.err
        return outcome.json

    return run
