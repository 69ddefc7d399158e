"""mtptune report, as it is typed."""

import errno
import os
import re
from xml.etree import ElementTree

import pytest

from tests.support import runs


@pytest.fixture
def search(tmp_path):
    return runs.search_run(tmp_path / "search")


@pytest.fixture
def lone(tmp_path):
    return runs.lone_bench_run(tmp_path / "lone")


def plots(page):
    return re.findall(r'data-plot="([\w-]+)"', page.read_text())


def test_the_page_in_the_folder_is_refreshed(cli, search):
    (search / "report.html").write_text("stale")
    outcome = cli("report", search)
    assert (outcome.code, outcome.err) == (0, f"Wrote {search / 'report.html'}\n")
    assert "Confirmed:" in outcome.out
    assert plots(search / "report.html") == [
        "configurations",
        "vram",
        "draft-length",
        "acceptance",
        "ceiling",
    ]


def test_a_plot_without_data_is_left_out(cli, tmp_path):
    runs.edit_json(runs.ablate_run(tmp_path) / "run.json", lambda header: header.update(ceiling_tps=None))
    cli("report", tmp_path)
    assert plots(tmp_path / "report.html") == ["flags", "configurations"]


def test_a_read_only_folder_still_reports(cli, lone, monkeypatch):
    real_open = os.open

    def refuse(path, *args, **options):  # root ignores permissions
        if str(path).startswith(str(lone)):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, *args, **options)

    monkeypatch.setattr(os, "open", refuse)
    outcome = cli("report", lone)
    assert outcome.code == 0
    assert "Decodes" in outcome.out
    assert "Read-only file system. Add -o" in outcome.err
    assert cli("report", lone, "-o", lone / "asked.html").code == 1


def test_json_holds_everything(cli, search):
    data = cli("report", search, "--json").json
    (run,) = data["runs"]
    assert (run["status"], run["kind"], data["comparable"]) == ("finished", "search", None)
    assert run["result"]["best"]["gain_low"] > 1
    assert run["configurations"][0]["config"] == run["result"]["best"]["config"]
    assert [(f["reason"], f["log"]) for f in run["failures"]] == [
        ("out_of_memory", "logs/004.log"),
        ("ruled_out", None),
    ]
    assert run["void"] == {"loop": 1}
    assert data["path"] == str(search / "report.html")


def test_json_says_whether_runs_are_comparable(cli, tmp_path, search, lone):
    other = runs.search_run(tmp_path / "other", story=runs.Story(name="Other"), finished=False)
    assert cli("report", search, lone, "--json").json["comparable"] is True
    data = cli("report", search, other, "--json").json
    assert (data["comparable"], data["path"], data["runs"][1]["result"]) == (False, None, None)
    (lone / "run.json").unlink()
    assert cli("report", search, lone, "--json").json["comparable"] is None


def test_markdown_names_no_home(cli, lone, tmp_path):
    text = cli("report", lone, "--markdown").out
    assert "```sh\n~/ik/build/bin/llama-server -m ~/'models/big model.gguf'\n```" in text
    assert "ada" not in text
    assert cli("report", lone, "-o", tmp_path / "post.md").code == 0
    assert (tmp_path / "post.md").read_text() == text


def test_one_plot_stands_alone(cli, search, tmp_path):
    target = tmp_path / "new" / "plot.svg"
    assert cli("report", search, "--plot", "draft-length", "-o", target).out == ""
    root = ElementTree.parse(target).getroot()
    assert root.tag == "{http://www.w3.org/2000/svg}svg"
    assert {"code-edit", "prose", "draft, predicted"} <= set(root.itertext())
    assert cli("report", search, "--plot", "draft-length").out == target.read_text()


def test_only_an_earlier_page_is_replaced_unasked(cli, lone, tmp_path):
    page, samples = tmp_path / "page.html", lone / "samples.jsonl"
    assert [cli("report", lone, "-o", page).code for _ in range(2)] == [0, 0]
    before = samples.read_bytes()
    refused = cli("report", lone, "-o", samples)
    assert (refused.code, samples.read_bytes()) == (2, before)
    page.write_text("mine")
    assert "--force" in cli("report", lone, "-o", page).err
    cli("report", lone, "-o", page, "--force")
    assert plots(page) == ["ceiling"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent"], "absent is not a run folder"),
        (["--json", "--markdown"], "Give only one"),
        (["--plot", "flags"], "no plot 'flags'. Give --plot one of: ceiling."),
        (["-o", "plot.svg"], "none was named"),
        (["-o", "."], "not an ordinary file"),
        (["-o", "-"], "needs a file name"),
    ],
)
def test_bad_input_gets_one_message(cli, lone, monkeypatch, args, message):
    monkeypatch.chdir(lone)
    outcome = cli("report", lone, *args)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
