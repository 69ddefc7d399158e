"""How many 64-bit memory channels a CPU has, going by its name."""

import re

from mtptune.probe.cpu import tidy_name

# The first match wins. A name that matches nothing gives None, never a default.
_CHANNELS = (
    (r"Xeon E5-[124]6\d\d", 4),
    (r"Xeon E5-[12]4\d\d", 3),
    (r"Xeon (E3-1\d{3}|E-2\d{3}|W-1\d{3}|D-15\d\d|[XL]34\d\d)", 2),
    (r"Xeon ([EXLW]5[56]\d\d|W3[56]\d\d)", 3),
    (r"Xeon (Bronze|Silver|Gold|Platinum) [3-8][12]\d\d", 6),
    (r"Xeon (Bronze|Silver|Gold|Platinum) [3-8][345]\d\d", 8),
    (r"Xeon (W-2[12]\d\d|w[357]-2[45]\d\d)", 4),
    (r"Xeon W-3[12]\d\d", 6),
    (r"Xeon (W-33\d\d|w[579]-3[45]\d\d|6[57]\d\d[PE])", 8),
    (r"Xeon 69\d\d[PE]", 12),
    (r"EPYC 4\w{3}", 2),
    (r"EPYC 7\w{3}", 8),
    (r"EPYC 8\w{3}", 6),
    (r"EPYC 9\w{3}", 12),
    (r"Threadripper PRO", 8),
    (r"Threadripper|Ryzen AI Max", 4),
    (r"Ryzen", 2),
    (r"Core i7 ([XW] )?9[2-9]\d\b", 3),
    (r"Core i7-(3820|39[367]0|4820|49[36]0|5820|59[36]0|68[05]0|69[05]0)[KX]?\b", 4),
    (r"Core i[79]-(7[89]|9[89]|109)\d\dXE?\b", 4),
    (r"Core i3-N\d{3}|Intel N\d{2,3}\b", 1),
    (r"Core (i[3579]|Ultra)", 2),
)


def channels_per_socket(cpu_name: str | None) -> int | None:
    name = tidy_name(cpu_name) or ""
    return next((count for pattern, count in _CHANNELS if re.search(pattern, name, re.IGNORECASE)), None)
