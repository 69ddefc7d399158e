"""The profile and the list of engines that a release wrote are still read, and can be added to."""

from tests.released.releases import each_release, lost
from tests.released.workshop import SERVERS


@each_release
def test_a_profile_reads_as_it_did(release, run):
    assert lost(release.answers["profile"], run("profiles show profile.yaml --json").json) == []


@each_release
def test_sharing_into_a_profile_keeps_its_results_and_comments(release, run, root):
    before = (root / "profile.yaml").read_text()
    comments = [line[line.index("#") :] for line in before.splitlines() if "#" in line]
    assert run("share runs/search -o profile.yaml --json").json["added"] is False
    assert run("share runs/grid -o profile.yaml --json").json["added"] is True

    after = (root / "profile.yaml").read_text()
    assert [comment for comment in comments if comment not in after] == []
    shares, results = release.answers["shares"], run("profiles show profile.yaml --json").json["results"]
    assert lost([shares["search"], shares["grid"]], results) == []


@each_release
def test_registered_engines_are_found_and_survive_an_addition(release, run, root):
    assert run(f"engines add spare {SERVERS['ik']}").code == 0
    listed = {engine["name"]: engine["path"] for engine in run("engines --json").json["engines"]}
    assert lost({name: str(root / path) for name, path in SERVERS.items()}, listed) == []
