"""One run from start to end: open its folder, let its strategy work, and write what it found."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mtptune.core.errors import MtptuneError
from mtptune.core.files import write_private
from mtptune.core.findings import Finding
from mtptune.core.progress import Progress, silent
from mtptune.launch.server.client import Client
from mtptune.model.info import ModelInfo
from mtptune.sweep.jobs.announcer import Announcer
from mtptune.sweep.jobs.request import Request
from mtptune.sweep.measure.conversation import Texts
from mtptune.sweep.measure.dispatcher import Hosts
from mtptune.sweep.measure.identities import Identities
from mtptune.sweep.measure.plan import Strategy
from mtptune.sweep.measure.runner import ServerRunner
from mtptune.sweep.measure.session import NotStoredError, Session
from mtptune.sweep.quality.gate import CacheGate, loss_findings
from mtptune.sweep.runs.draft_curve import curves
from mtptune.sweep.runs.folder import HEADER, RESULT, Run, load_run, read_record, read_samples, to_json
from mtptune.sweep.runs.header import METHOD, Header
from mtptune.sweep.runs.result import Result
from mtptune.sweep.runs.status import STATUS
from mtptune.sweep.runs.store import open_store
from mtptune.sweep.runs.tables import write_tables
from mtptune.sweep.samples.objective import Metric
from mtptune.sweep.samples.sample import Sample
from mtptune.sweep.steps.caveats import caveats
from mtptune.sweep.steps.noise_warnings import doubts
from mtptune.sweep.steps.rereading import rereading
from mtptune.sweep.workloads.prompt_sets import Workloads

MakeStrategy = Callable[[Header], Strategy]
_NOT_FINAL = Finding(
    "still-searching",
    "note",
    "This answer is confirmed, and the run was still looking for a better one when it wrote it.",
    "If the run has stopped, the same command resumes it.",
)


@dataclass(frozen=True)
class Job:
    header: Header
    request: Request
    workloads_for: Callable[[Header], Workloads]
    strategy: MakeStrategy  # of a header, because a resumed run plans with the profile it began with
    findings: Sequence[Finding] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)
    remote: Client | None = None
    estimated_tps: float | None = None
    models: Sequence[ModelInfo] = ()  # it cannot be executed while one of them is remote
    gate: CacheGate | None = None

    @property
    def texts(self) -> Texts:
        return Texts(self.request.tokens, self.sampling)


def execute(job: Job, folder: Path, progress: Progress = silent, hosts: Hosts | None = None) -> Run:
    """On this machine, unless `hosts` are given."""
    earlier_budget_s = read_record(folder / HEADER, Header).budget_s if (folder / HEADER).is_file() else 0
    with open_store(folder, job.header) as store:
        if job.gate and store.header.cache_losses is None:
            store.amend(cache_losses=job.gate.measure(folder, progress))
        header, request = store.header, job.request
        if store.earlier:
            progress(f"Resuming: {len(store.earlier)} samples are already in {folder}", None)
        if (
            header.method != METHOD
            and (ended := load_run(folder)).result
            and _has_ended(ended, earlier_budget_s)
        ):
            write_tables(folder, ended.samples)
            write_private(folder / RESULT, to_json(ended.result, indent=2))
            return ended
        identities = Identities(_fingerprints(header.engines), _fingerprints(header.models))
        workloads = job.workloads_for(header)
        session = Session(
            hosts or ServerRunner(folder / "logs", job.texts, job.remote, identities),
            request.first_workloads(workloads) if header.method == 1 else workloads,
            Metric(request.objective, request.tokens),
            request.limits,
            earlier=store.earlier,
            append=store.append,
        )
        session.announce = Announcer(session, folder, progress)

        def write(found: Result) -> Run:
            samples, damage = read_samples(folder)
            result = _completed(found, job, header, session, samples, hosts)
            write_tables(folder, samples)
            write_private(folder / RESULT, to_json(result, indent=2))
            return Run(folder, header, samples, result, damage)

        def publish(found: Result) -> None:
            """What an earlier budget proved stays until the run ends."""
            if not session.only_replays and not (folder / RESULT).exists():
                write(
                    found.model_copy(update={"is_final": False, "findings": [*session.findings, _NOT_FINAL]})
                )

        session.publish = publish
        try:
            found = _conclusion(job.strategy, header, session)
        except BaseException:
            with suppress(MtptuneError):  # the disk may be full, and that error is the one to show
                write_tables(folder, read_samples(folder)[0])
            raise
        finally:
            with suppress(OSError):
                (folder / STATUS).unlink()
        return write(found)


def _has_ended(run: Run, earlier_budget_s: float) -> bool:
    """Whether its result is final, covers every sample, and has not been given more time since."""
    assert run.header and run.result
    is_current = math.isclose(run.result.seconds, sum(sample.seconds for sample in run.samples), abs_tol=0.1)
    return run.result.is_final and is_current and run.header.budget_s <= earlier_budget_s


def _completed(
    found: Result, job: Job, header: Header, session: Session, samples: list[Sample], hosts: Hosts | None
) -> Result:
    findings = [
        *job.findings,
        *found.findings,
        *(hosts.findings if hosts else ()),
        *caveats(found, session, job.request.prompt_file),
        *rereading(samples, found, header),
        *loss_findings(header, found.best),
        *doubts(samples, header.profile.cpu.threads),
    ]
    return found.model_copy(
        update={
            "kind": job.header.kind,
            "objective": job.request.objective,
            "speculation": curves(samples, found.surface),
            "cache_losses": header.cache_losses or [],
            "launches": 0 if job.remote else len({sample.launch for sample in samples} - {None}),
            "seconds": round(sum(sample.seconds for sample in samples), 1),
            "findings": list(dict.fromkeys(findings)),
        }
    )


def _fingerprints(files: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    return {str(file.get("path")): str(file.get("fingerprint")) for file in files}


def _conclusion(strategy: MakeStrategy, header: Header, session: Session) -> Result:
    """What each earlier budget concluded is replayed first, so that a larger one cannot end with less."""

    def within(budget_s: float) -> Result:
        session.raise_budget(budget_s)
        found = strategy(header).run(session)
        return found.model_copy(update={"findings": session.findings})

    proved = None
    session.only_replays = True
    for budget_s in header.earlier_budgets_s:
        with suppress(NotStoredError, MtptuneError):
            if (earlier := within(budget_s)).best.verdict == "faster":
                proved = earlier
    session.only_replays = False
    last = within(header.budget_s)
    if proved is None or last.best.verdict == "faster":
        return last
    # A longer look at the same winner may take the verdict back; a new rival's failure does not.
    return last if proved.best.config in [entry.config for entry in last.comparisons] else proved
