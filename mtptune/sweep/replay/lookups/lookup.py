"""What every lookup is given, and what the walk asks of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mtptune.flags.tables.dialects import Dialect
from mtptune.sweep.replay.recording import Recording


class Lookup(ABC):
    """One stage of one server process. `match` and `length` are in tokens, and None where they are unset."""

    def __init__(
        self, recordings: tuple[Recording, ...], dialect: Dialect, match: int | None, length: int | None
    ) -> None:
        self.recordings, self.dialect = recordings, dialect
        self.start(match, length)

    @abstractmethod
    def start(self, match: int | None, length: int | None) -> None:
        """The server has started."""

    @abstractmethod
    def begin(self, request: int) -> None:
        """The prompt of the recording with this index has been read."""

    @abstractmethod
    def draft(self, seen: int) -> Sequence[int]:
        """What would follow the first `seen` tokens of prompt and answer. The last is not evaluated yet."""

    def accept(self, drafted: int, accepted: int) -> None:  # noqa: B027
        """How its last draft fared. `drafted` is the length before the server cut it."""
