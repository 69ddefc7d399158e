"""The full-context test. Some memory is claimed only by a long prompt, well after a clean start."""

import math

from mtptune.core.findings import Finding
from mtptune.core.units import clock
from mtptune.sweep.measure.config import Ask, Config, Trial
from mtptune.sweep.measure.session import Session
from mtptune.sweep.samples.sample import CONTEXT, Sample, known
from mtptune.sweep.workloads.builtin.prompts import filler_text
from mtptune.sweep.workloads.prompt import Prompt, asking

# Attention grows with the prompt: about here it has doubled the cost of a token; a guess.
DOUBLING_TOKENS = 6000
SHORTEST_TOKENS = 768  # more than one default micro-batch
BUDGET_SHARE = 0.25  # the most that is held back for this; a guess


def expected_s(session: Session, config: Config, tokens: int) -> float:
    rates = known(session.of(config), "prefill_tps") or known(session.samples, "prefill_tps")
    load_s = max(known(session.of(config), "load_s"), default=0)
    return load_s + tokens / min(rates, default=math.inf) * (1 + tokens / DOUBLING_TOKENS)


def reserve_s(session: Session, config: Config, context_tokens: int) -> float:
    return min(expected_s(session, config, context_tokens), BUDGET_SHARE * session.limits.budget_s)


def survives(session: Session, config: Config, context_tokens: int, *, within_s: float) -> bool:
    """Send the longest prompt that the context holds, or that `within_s` allows."""
    if any(sample.prompt == f"{CONTEXT}-{context_tokens}" for sample in _passed(session, config)):
        return True
    tokens = context_tokens
    while tokens > SHORTEST_TOKENS and expected_s(session, config, tokens) > within_s:
        tokens = max(SHORTEST_TOKENS, tokens * 7 // 8)
    text = f"{filler_text(tokens, seed=0)}\n\nSummarize these reports."
    prompt = Prompt(f"{CONTEXT}-{tokens}", CONTEXT, asking(text), fill_tokens=tokens)
    samples = session.run(Trial(CONTEXT, 0, config, (Ask(config, prompt),)))
    return not session.is_out(config) and all(sample.status != "failed" for sample in samples)


def _passed(session: Session, config: Config) -> list[Sample]:
    return [sample for sample in session.of(config, CONTEXT) if sample.status == "ok"]


def tested_tokens(session: Session, config: Config) -> int | None:
    return max((sample.prompt_tokens or 0 for sample in _passed(session, config)), default=None)


def shortfall(session: Session, config: Config, context_tokens: int) -> Finding | None:
    """What a recommendation must admit if its context was not filled."""
    samples = session.of(config, CONTEXT)
    if failed := [sample for sample in samples if sample.status == "failed"]:
        message = f"'{config.label}' failed on a prompt that nearly fills its context: {failed[0].cause}"
        return Finding("context-failed", "warning", message, "Sweep again with a smaller --set ctx=N.")
    tokens = tested_tokens(session, config)
    if any(sample.prompt == f"{CONTEXT}-{context_tokens}" for sample in _passed(session, config)):
        return None
    tried = f"only {tokens:,} tokens" if tokens else "no prompt near the limit"
    message = (
        f"The budget allowed {tried} in the test of '{config.label}', whose context is {context_tokens:,}."
    )
    needed = clock(expected_s(session, config, context_tokens))
    fix = f"Repeat the sweep with a larger --budget: the whole test may take {needed}."
    return Finding("context-untested", "warning", message, fix)
