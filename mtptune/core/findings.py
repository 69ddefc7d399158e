"""Something worth telling the user, with what to do about it."""

from dataclasses import asdict, dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    id: str  # stable, in kebab-case: programs match on it
    severity: Severity
    message: str
    fix: str | None = None

    def to_json(self) -> dict[str, str | None]:
        return asdict(self)
