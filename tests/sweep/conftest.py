import pytest

from mtptune.probe.machine import current_profile, remember
from tests.support.fake_server import write_fake_server
from tests.support.gguf_files import write_model


@pytest.fixture(scope="session")
def measured_profile(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTPTUNE_HOME", str(tmp_path_factory.mktemp("home")))
        return current_profile()


@pytest.fixture(autouse=True)
def bandwidth_known(home, measured_profile):
    """Or every test would measure it again."""
    remember(measured_profile)


@pytest.fixture
def fake(tmp_path):
    def make(*rules, name="llama-server", **options):
        script = [{"when": when.split(), "do": action} for when, action in rules]
        return write_fake_server(tmp_path / "build" / name, rules=script, **options)

    return make


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf")
