"""mtptune, followed by one line that says how long it only waited for a server to load, answer or end."""

import atexit
import json
import time
from collections import Counter

from mtptune.cli import main
from mtptune.launch.server.client import Client
from mtptune.launch.server.server import Server

spent = Counter()


def clock(owner, name):
    method = getattr(owner, name)

    def timed(*args, **options):
        wall_s, cpu_s = time.perf_counter(), time.process_time()
        try:
            return method(*args, **options)
        finally:
            # Time in which mtptune computed is its own, even during a request.
            spent["waiting_s"] += time.perf_counter() - wall_s - (time.process_time() - cpu_s)

    setattr(owner, name, timed)


clock(Server, "_await_ready")
clock(Server, "stop")
clock(Client, "complete")
atexit.register(lambda: print(json.dumps(spent)))
main()
