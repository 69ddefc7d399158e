"""Getting trials launched, on one host or several, and storing each sample as it comes.

A first failure is stored as a mishap. The witness, a configuration that has worked, is then launched as a
control, and the trial after it. Only a second failure, with the control working in between, counts.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import Protocol

from mtptune.core.awake import awake_s
from mtptune.core.errors import MtptuneError
from mtptune.core.findings import Finding
from mtptune.sweep.measure.config import Ask, Config, Trial
from mtptune.sweep.measure.runner import Runner, Waits
from mtptune.sweep.samples.sample import CONTROL, SLEPT, Sample, grouped, known

Heat = Sequence[Trial]  # trials that will be compared, and so must run on one host


# Before each launch of a control, while it fails; a remount or a restart may take a minute; a guess.
CONTROL_WAITS_S = (0, 3, 10, 45)


class HostLostError(Exception):
    """The host went away during a trial. That says nothing about the configuration."""


class Hosts(Protocol):
    findings: list[Finding]

    def runners(self) -> Mapping[str, Runner]:
        """By host, for those that can be reached now. Raises MtptuneError if there is none."""

    def stop(self) -> None:
        """Make every runner end its server and raise."""


@dataclass(frozen=True)
class Orders:
    """What the session knows, for one batch of heats."""

    waits: Waits
    left_s: float  # no request is sent after this
    begin_within_s: float  # and no heat is begun after this
    announce: Callable[[Trial, int, str | None], None]
    witness: Config | None  # until there is one, no failure can be confirmed


class Launcher:
    def __init__(
        self,
        where: Runner | Hosts,
        earlier: Iterable[Sample],
        append: Callable[[Sample], None],
        pause_s: float,
    ) -> None:
        self.stored: dict[str, list[Sample]] = defaultdict(list, grouped(earlier, attrgetter("trial")))
        self._where, self._append, self._pause_s = where, append, pause_s
        self._launch = max((s.launch or 0 for own in self.stored.values() for s in own), default=0)
        self._mark_s = awake_s()
        self._lock = threading.RLock()

    @property
    def is_shared(self) -> bool:
        return not isinstance(self._where, Runner)

    def store(self, trial: Trial, sample: Sample, launch: int | None = None, host: str | None = None) -> None:
        with self._lock:
            now_s = awake_s()
            asked = next((ask.prompt for ask in trial.asks if ask.prompt.id == sample.prompt), None)
            update = {
                "at_depth": asked and asked.depth,
                "turn": asked and asked.turn,
                "launch": launch,
                "host": host,
                "stage": (asked and asked.stage) or trial.stage,
                "round": trial.round,
                "trial": trial.key,
                "concurrency": trial.concurrency,
                "seconds": sample.seconds or round(now_s - self._mark_s, 3),  # a runner may keep its own time
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
            }
            sample = sample.model_copy(update=update)
            self._mark_s = now_s
            self._append(sample)
            self.stored[trial.key].append(sample)

    def complete(self, heats: Sequence[Heat], orders: Orders) -> None:
        """Launch what the store lacks for each heat to be whole on some host."""
        batch = _Batch(self, heats, orders)
        if isinstance(self._where, Runner):
            for heat in batch.unfinished():
                batch.run(heat, None, self._where)
        else:
            batch.share_out(self._where)

    def launch(
        self, trial: Trial, host: str | None, runner: Runner, orders: Orders, goes_on: Callable[[], bool]
    ) -> None:
        stored = self.stored[trial.key]
        has_failed = any(sample.is_mishap and sample.reason != SLEPT for sample in stored)
        if has_failed and orders.witness:
            self._control(trial, orders.witness, host, runner, orders)
        self._run(trial, trial, host, runner, orders, goes_on, is_final=has_failed and bool(orders.witness))

    def _control(
        self, trial: Trial, witness: Config, host: str | None, runner: Runner, orders: Orders
    ) -> None:
        control = Trial(CONTROL, 0, witness, ())
        for wait_s in CONTROL_WAITS_S:
            time.sleep(wait_s)
            self._run(control, trial, host, runner, orders, lambda: True, is_final=False)
            if (last := self.stored[trial.key][-1]).reason == CONTROL:
                return
        raise MtptuneError(
            f"'{witness.label}' worked before and now keeps failing, so the run has stopped. {last.cause}",
            "Nothing was held against any setting. Once that is mended, the same command resumes.",
        )

    def _run(
        self,
        trial: Trial,
        stored_with: Trial,
        host: str | None,
        runner: Runner,
        orders: Orders,
        goes_on: Callable[[], bool],
        *,
        is_final: bool,
    ) -> None:
        def record(sample: Sample) -> bool:
            if sample.status == "failed" and not is_final:
                sample = sample.model_copy(update={"status": "void"})
            self.store(stored_with, sample, number, host)
            return goes_on()

        with self._lock:
            orders.announce(trial, self._launch + 1, host)
            self._launch = number = self._launch + 1
        time.sleep(self._pause_s)
        runner.run(trial, number, orders.waits, record)


@dataclass
class _Batch:
    launcher: Launcher
    heats: Sequence[Heat]
    orders: Orders

    def unfinished(self) -> list[Heat]:
        return [heat for heat in self.heats if not self._is_whole(heat)]

    def run(self, heat: Heat, host: str | None, runner: Runner) -> None:
        def goes_on(trial: Trial) -> bool:
            return self._spent_s() < self.orders.left_s and bool(self._lacking(trial, host))

        for trial in heat:
            while goes_on(trial):
                rest = replace(trial, asks=self._lacking(trial, host))
                self.launcher.launch(rest, host, runner, self.orders, partial(goes_on, trial))
                last = self.launcher.stored[trial.key][-1]
                if not last.is_mishap or not (self.orders.witness or last.reason == SLEPT):
                    break

    def share_out(self, hosts: Hosts) -> None:
        """One heat at a time on each host. A heat whose host is lost begins again on another."""
        waiting = self.unfinished()
        running: dict[Future[None], tuple[Heat, str]] = {}
        with ThreadPoolExecutor(len(self.heats) or 1) as pool:
            try:
                while waiting or running:
                    busy = {host for _, host in running.values()}
                    idle = {host: runner for host, runner in hosts.runners().items() if host not in busy}
                    while waiting and idle:
                        if self._is_worth_beginning(heat := waiting.pop(0)):
                            host = min(idle, key=lambda name: sum(bool(self._lacking(t, name)) for t in heat))
                            running[pool.submit(self.run, heat, host, idle.pop(host))] = heat, host
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        heat, _ = running.pop(future)
                        try:
                            future.result()
                        except HostLostError:
                            waiting.insert(0, heat)
            except BaseException:
                hosts.stop()
                raise

    def _own(self) -> list[Sample]:
        keys = {trial.key for heat in self.heats for trial in heat}
        return [sample for key in keys for sample in self.launcher.stored.get(key, ())]

    def _spent_s(self) -> float:
        return sum(known(self._own(), "seconds"))

    def _answers(self, trial: Trial) -> list[Sample]:
        return self.launcher.stored.get(trial.key, [])

    def _lacking(self, trial: Trial, host: str | None) -> tuple[Ask, ...]:
        answers = self._answers(trial)
        if any(sample.status in ("failed", "skipped") for sample in answers):
            return ()
        sound = [sample for sample in answers if sample.host == host and not sample.is_mishap]
        done = {(sample.config, sample.prompt) for sample in sound}
        gives_no_tokens = any(s.tokens for s in sound) and not any(s.trace for s in sound)
        taken_s = math.inf if gives_no_tokens else sum(known(sound, "seconds"))
        return tuple(
            ask
            for ask in trial.asks
            if (ask.config.id, ask.prompt.id) not in done and (ask.until_s is None or taken_s < ask.until_s)
        )

    def _is_whole(self, heat: Heat) -> bool:
        hosts = {sample.host for trial in heat for sample in self._answers(trial)}
        return any(not any(self._lacking(trial, host) for trial in heat) for host in hosts)

    def _is_worth_beginning(self, heat: Heat) -> bool:
        """Not once time is up, nor when a failure has left it nothing to compare."""
        failed = {sample.config for sample in self._own() if sample.status == "failed"}
        fit = [trial for trial in heat if trial.config.id not in failed]
        return len(fit) >= min(2, len(heat)) and self._spent_s() <= self.orders.begin_within_s
