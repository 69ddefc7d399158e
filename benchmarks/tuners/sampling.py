"""What watching a server costs it: the same request with and without the sampler, in one process."""

import json
import math
import time
from contextlib import ExitStack
from statistics import fmean

from benchmarks.tuners.cases import TOKENS
from benchmarks.tuners.table import shown
from mtptune.flags.commands.command import Command
from mtptune.launch.builds.engine import inspect_engine
from mtptune.launch.process.resource_monitor import Sampler
from mtptune.launch.server.server import Server
from mtptune.sweep.measure.timing import WARM_UP
from mtptune.sweep.samples.estimate import Estimate
from mtptune.sweep.workloads.sampling import GREEDY

SECONDS = 45


def measure(case):
    if (saved := case.folder / "sampling.json").exists():
        return
    program, *args = case.command([])
    caps = inspect_engine(program).caps
    with Server(Command(program, tuple(args)), caps, case.folder / "sampling.log") as server:
        tokens = server.client.prompt_tokens(WARM_UP.messages)

        def request(watched):
            """The decode speed, and the share of a core that this process's other threads took."""
            with ExitStack() as stack:
                if watched:
                    stack.enter_context(stack.enter_context(Sampler(server.pid)).window())
                others_s = time.process_time() - time.thread_time()
                began_s = time.perf_counter()
                answer = server.client.complete(tokens, max_tokens=TOKENS, sampling=GREEDY)
                others_s = time.process_time() - time.thread_time() - others_s
                return answer.decode_tps, others_s / (time.perf_counter() - began_s)

        request(False)
        logs, shares, end_s = [], [], time.monotonic() + SECONDS
        while time.monotonic() < end_s:
            pair = {watched: request(watched) for watched in (True, False)[:: -1 if len(logs) % 2 else 1]}
            logs.append(math.log(pair[True][0] / pair[False][0]))
            shares.append(pair[True][1])
    saved.write_text(json.dumps({"logs": logs, "core_shares": shares}))
    print(
        f"Speed with sampling over without: {shown(Estimate(tuple(logs)))}; it took {fmean(shares):.2%} "
        "of a core."
    )
