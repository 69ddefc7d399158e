"""How every run begins: with a baseline that works."""

import time
from collections.abc import Sequence

from mtptune.core.errors import MtptuneError
from mtptune.core.findings import Finding
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.session import Session

MOST_STAND_INS = 6  # with this many failing, the fault is not in the settings; a guess
RETRY_WAIT_S = 3  # when nothing works, in case that passes; a guess


def working_baseline(session: Session, stage: str, candidates: Sequence[Config]) -> Config:
    """The first of `candidates` that runs. Its launch is also its first of `stage`."""

    def works(config: Config) -> bool:
        samples = [sample for sample in session.measure(stage, 0, config) if sample.config == config.id]
        return bool(samples) and not samples[-1].is_mishap and not session.is_out(config)

    wanted, *others = candidates
    stand_ins = [config for config in others if not config.obstacle][:MOST_STAND_INS]
    working = next(filter(works, [wanted, *stand_ins]), None)
    if working is None and not session.is_out(wanted):
        time.sleep(RETRY_WAIT_S)
        working = wanted if works(wanted) else None
    if working is None:
        fix = "The run's logs folder has more. The same command tries again."
        raise MtptuneError(f"No configuration ran. {_cause(session, wanted)}", fix)
    session.witness(working)
    if working != wanted and not works(wanted):
        message = f"The baseline failed, so gains are against '{working.label}'. {_cause(session, wanted)}"
        session.findings.append(Finding("baseline-failed", "warning", message))
        wanted = working
    session.rely_on(wanted)
    return wanted


def _cause(session: Session, config: Config) -> str:
    failures = (s for s in session.of(config) if s.status in ("failed", "skipped") or s.is_mishap)
    return next((sample.cause for sample in failures), None) or "The budget ended first."
