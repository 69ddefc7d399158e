"""How every run begins: with a baseline that works."""

from collections.abc import Sequence

from mtptune.core.errors import MtptuneError
from mtptune.core.findings import Finding
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.session import Session


def working_baseline(session: Session, stage: str, candidates: Sequence[Config]) -> Config:
    """The first of `candidates` that runs. Its launch is also its first of `stage`."""
    wanted = candidates[0]
    for config in candidates:
        samples = session.measure(stage, 0, config)
        if samples and not session.is_out(config):
            if config != wanted:
                message = (
                    f"The baseline failed, so gains are against '{config.label}'. {_cause(session, wanted)}"
                )
                session.findings.append(Finding("baseline-failed", "warning", message))
            session.rely_on(config)
            return config
        if any(sample.reason == "bad_binary" for sample in samples):
            break
    raise MtptuneError(f"No configuration ran. {_cause(session, wanted)}", "The run's logs folder has more.")


def _cause(session: Session, config: Config) -> str:
    return next((s.cause for s in session.of(config) if s.status in ("failed", "skipped")), None) or ""
