"""A launch decides about an MTP head whose architecture no table lists."""

import json

import pytest

from tests.support.fake_server import launches
from tests.support.gguf_files import write_model
from tests.support.helps import catalogue_help

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf", arch="novel", mtp=1)


@pytest.mark.parametrize("fault", [None, "no_mtp_context", "no_drafts"])
def test_the_head_is_tried_and_wins_only_if_it_drafts(sweep, fake, tmp_path, fault):
    rules = [(spec, {"speed": 2}) for spec in ("draft-mtp", "ngram-mod,draft-mtp")]
    rules += [(spec, fault) for spec, _ in rules if fault]
    text = catalogue_help("mainline", defaults={"--spec-draft-n-max": 5})
    server = fake(*rules, family="mainline", help_text=text)
    outcome, _ = sweep(server)
    assert any("draft-mtp" in launch["args"] for launch in launches(server))
    assert ("mtp" in outcome.json["best"]["settings"].get("spec", "")) == (fault is None)
    header = json.loads((tmp_path / "run" / "run.json").read_text())
    assert header["engines"][0]["help"]["defaults"] == {"draft_len": 5}
