"""mtptune, followed by one line that says how much processor time it took itself."""

import atexit
import json
import time

from mtptune.cli import main

atexit.register(lambda: print(json.dumps({"own_cpu_s": time.process_time()})))
main()
