"""What `recheck` says where the truth is known: python -m benchmarks.rechecks [RUNS]"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from tests.support.simulation import recheck_alarm, space_for

RUNS = int(sys.argv[1]) if sys.argv[1:] else 500
CASES = {
    "no loss": {},
    "the winner loses 15%": {"gain_kept": 0.85},
    "both lose 15%": {"speed_kept": 0.85},
}

rows = []
with tempfile.TemporaryDirectory() as folder:
    space = space_for(Path(folder))
    for loudness in (1, 2):
        for case, loss in CASES.items():
            outcomes = [recheck_alarm(space, seed, loudness=loudness, **loss) for seed in range(RUNS)]
            alarms, passes, launches = map(fmean, zip(*outcomes, strict=True))
            figures = {"alarms": alarms, "passes": passes, "launches": launches}
            rows.append({"case": case, "noise": loudness, "runs": RUNS} | figures)
            print(rows[-1])
(Path(__file__).parent / "results" / "rechecks.json").write_text(json.dumps(rows, indent=1) + "\n")
