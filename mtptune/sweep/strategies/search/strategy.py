"""The search: record once, try speculation, model the other settings, and confirm. Then look wider."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mtptune.flags.tables.settings import Settings, needing
from mtptune.sweep.measure.block import Ask, Block, asks_of
from mtptune.sweep.measure.config import Config
from mtptune.sweep.measure.lab import Lab
from mtptune.sweep.measure.plan import Step, planned
from mtptune.sweep.runs.result import Result
from mtptune.sweep.samples.objective import Objective
from mtptune.sweep.samples.sample import CONFIRM, GUESS, RECORD
from mtptune.sweep.steps import concurrency, edge, full_context
from mtptune.sweep.steps.baseline import working_baseline
from mtptune.sweep.steps.finals import FIRST_CONTEST, Contest, Finals, Verdict
from mtptune.sweep.steps.recommended import try_recommended, warnings_of
from mtptune.sweep.steps.space import Space
from mtptune.sweep.steps.stages import EDGE, SPECULATION
from mtptune.sweep.strategies.search import recording
from mtptune.sweep.strategies.search.choices import options
from mtptune.sweep.strategies.search.drafting_space import is_usual
from mtptune.sweep.strategies.search.looking import FIRST_DESIGNS, Look, drafting_families
from mtptune.sweep.strategies.search.pairing import with_baseline
from mtptune.sweep.strategies.search.settings_model import design_block

# For the plan, from benchmarks/simulated.py.
DESIGNS_PER_OPTION = 1  # each gets two launches, which it shares with others
SECOND_CONTESTS = 0.3  # the share of searches in which the wider look finds a better leader
DRAFTINGS = 3  # the first leader, the leader with the best settings, and a repeat or a rival
EDGE_LAUNCHES = 4


@dataclass
class Search:
    space: Space
    objective: Objective = Objective.DECODE
    seeds: Sequence[Settings] = ()
    crowds: Sequence[int] = ()
    allows_loss: bool = False

    def run(self, lab: Lab) -> Result:
        """Each stage's outcome is stored. A larger budget adds one more wider look."""
        finals = self._finals(lab, self._record(lab))
        look, stages = Look(finals, self.starts(), self.seeds), lab.stages

        def first_verdict() -> Verdict:
            contest = stages.once(FIRST_CONTEST, Contest, look.first)
            return finals.conclude(contest) if contest.finalists else Verdict()

        stages.once("verdict/first", Verdict, first_verdict)
        *_, held = stages.under("verdict", Verdict).values()
        verdict = stages.once(f"verdict/{lab.budget.total_s:g}", Verdict, lambda: self._widen(look, held))
        outcome = finals.outcome(verdict)
        try_recommended(outcome, finals.context_tokens, finals.keep_s)
        drafters = [outcome.best(), *(config for _, config in look.speculation().ranking())]
        crowds = concurrency.compare(lab, self.space, drafters, self.crowds)
        result = self._result(look, verdict)
        findings = [*result.findings, *look.left_out()]
        return result.model_copy(update={"concurrency": crowds, "findings": findings})

    def _record(self, lab: Lab) -> Config:
        """Return the baseline, once its answers are recorded."""
        starts = self.starts()
        stand_ins = [*starts, *list(edge.retreats(self.space, starts[0]))[1::2]]

        def asks() -> list[Ask]:
            return recording.recording_asks(lab)

        baseline = working_baseline(lab, RECORD, [self.space.baseline, *stand_ins], asks)
        if not any(sample.stage in (SPECULATION, CONFIRM) for sample in lab.samples) or not lab.of(
            baseline, RECORD
        ):
            lab.launch(RECORD, 0, baseline, asks)  # a smaller budget may have ended it early
        return baseline

    def _widen(self, look: Look, held: Verdict) -> Verdict:
        finals, lab = look.finals, look.lab
        if finals.outcome(held).likely_winner() and not look.untried_speculation():
            held = finals.conclude(held.contest)  # settling that is what a larger budget was given for
        winner = finals.outcome(held).best()
        if winner != finals.baseline:
            lab.publish(self._result(look, held))
        name = f"contest/{lab.budget.total_s:g}"
        later = finals.conclude(lab.stages.once(name, Contest, lambda: look.wider(held.contest, winner)))
        # A longer look at the same winner may take the verdict back; a new leader's failure does not.
        if later.stage == held.stage or winner == finals.baseline:
            return later
        return later if finals.outcome(later).best() != finals.baseline else held

    def _result(self, look: Look, verdict: Verdict) -> Result:
        finals, speculation = look.finals, look.speculation()
        outcome = finals.outcome(verdict)
        return Result(
            **outcome.fields(),
            changes=[*speculation.changes(), *look.changes()],
            surface=speculation.surface(),
            context_tested_tokens=full_context.tested_tokens(look.lab, outcome.best()),
            findings=[*verdict.findings, *warnings_of(outcome, finals.context_tokens)],
        )

    def _finals(self, lab: Lab, baseline: Config) -> Finals:
        keep_s = concurrency.reserve_s(lab, baseline, self.crowds)
        tokens = self.space.context_tokens
        return Finals(lab, self.space, baseline, tokens, not self.allows_loss, keep_s, backs_off=True)

    def starts(self) -> list[Config]:
        """Without speculation: each build's proposal, then shared results, then the user's own command."""
        space, first = self.space, self.space.engines[0]
        plain = {"spec": "none"} | dict.fromkeys(needing("speculation"))
        starts = [space.config(engine, space.plain(engine)) for engine in space.engines]
        starts += [space.config(first, space.proposed(first, **seed.given() | plain)) for seed in self.seeds]
        if typed := space.typed_baseline:
            starts.append(space.with_speculation(typed, "none") if typed.settings.stages else typed)
        return list(dict.fromkeys(map(space.without_speculation, starts)))

    def plan(self, lab: Lab) -> list[Step]:
        space, baseline, starts = self.space, self.space.baseline, self.starts()
        finals = self._finals(lab, baseline)
        kinds = [family for family in drafting_families(space, starts[0], self.objective) if is_usual(family)]
        likely = space.with_speculation(starts[0], kinds[0].spec) if kinds else starts[0]
        recorded = recording.planned_recording(lab, baseline)
        steps = [planned(lab, f"{baseline.label}, whose answers are kept for replay", recorded)]

        def spare_s() -> float:
            return finals.search_end_s() - sum(step.seconds for step in steps)

        def add(tries: str, block: Block, wanted: float, least: int = 0) -> None:
            affordable = spare_s() / max(lab.cost_s(block), 1e-9)
            step = planned(lab, tries, block, max(least, min(wanted, int(affordable))))
            steps.append(replace(step, is_cut=affordable < wanted))

        drafters = recording.drafters_alone(space, starts[0]) if kinds else []
        if kinds:
            heads = sum(len(kind.stages) == 1 and kind.drafters[0].uses_model for kind in kinds) - len(
                drafters
            )
            block = with_baseline(
                lab, Block(SPECULATION, 0, {likely: asks_of(recording.compared_prompts(lab))}), baseline
            )
            add(
                ", ".join(dict.fromkeys(str(kind.spec) for kind in kinds)),
                block,
                DRAFTINGS + max(0, heads),
                1,
            )
        if drafters:
            block = Block(GUESS, 0, {drafters[0]: asks_of(ask.prompt for ask in recorded.asks[baseline])})
            add(", ".join(config.label for config in drafters), block, len(drafters))
        free = options(space, starts[0], self.objective)
        choices = [option.choice for option in free]
        choices += [
            option.choice for option in options(space, likely, self.objective) if option.is_of_drafter
        ]
        designs = len(starts) + max(min(FIRST_DESIGNS, len(free)), DESIGNS_PER_OPTION * len(free))
        tries = ", ".join([*(config.label for config in starts), *dict.fromkeys(choices)])
        add(tries, design_block(lab, baseline, 0, replace(starts[0], id="design")), designs)
        if space.shifted(likely, 1):
            block = replace(full_context.block_for(likely, space.context_tokens), stage=EDGE)
            add("more layers on the GPU, at a full context", block, EDGE_LAUNCHES)
        leader = replace(likely, id="leader")
        proof = finals.plan(leader, lab.budget.total_s - sum(step.seconds for step in steps))
        if spare_s() > sum(step.seconds for step in proof):
            launches, seconds = sum(step.launches for step in proof), sum(step.seconds for step in proof)
            tries = "a better leader, if the later settings give one"
            proof.append(Step(CONFIRM, tries, round(SECOND_CONTESTS * launches), SECOND_CONTESTS * seconds))
        return [*steps, *proof, *concurrency.plan(lab, baseline, self.crowds)]
