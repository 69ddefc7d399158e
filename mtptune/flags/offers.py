"""What a build gives a sweep to try."""

from mtptune.flags.capabilities import Capabilities
from mtptune.flags.tables.catalogue import flags_of
from mtptune.flags.tables.settings import TABLE


def offers(caps: Capabilities) -> list[str]:
    rows = {name: row for name, row in TABLE.items() if "gpu" not in row.needs or caps.gpu is not False}
    searched = (name for name, row in rows.items() if row.tries and any(map(caps.spelling, flags_of(name))))
    return [*searched, *(f"spec={kind}" for kind in caps.spec_types)]
