"""What a wire does."""

from abc import ABC, abstractmethod
from collections.abc import Set

Arrival = tuple[int, bytes | None]
"""A rank and what it has sent. ``None`` says that it has closed its end. Those from one rank keep their order."""


class Wire(ABC):
    """One rank's connections. Sending never blocks. Only :meth:`wait_for_deaths` may run beside the other methods."""

    silent: Set[int] = frozenset()
    """The ranks whose host has stopped answering."""

    @abstractmethod
    def send(self, rank: int, body: bytes) -> None:
        """Send a message to a rank that is a partner in meetings."""

    @abstractmethod
    def tell_all(self, body: bytes) -> None:
        """Send a notice to every other rank. No two notices are the same."""

    @abstractmethod
    def receive(self, seconds: float) -> list[Arrival]:
        """Whatever has arrived. If nothing has, it waits up to ``seconds``."""

    def is_sending(self, rank: int) -> bool:
        """Whether a message would stall unless this rank goes on calling :meth:`receive`."""
        return False

    @abstractmethod
    def wait_for_deaths(self, seconds: float) -> set[int]:
        """The ranks that have exited or fallen silent. If there are none, it waits up to ``seconds``."""

    @abstractmethod
    def close(self) -> None:
        """Finish sending, if that is quick. To the other ranks it is as if this one had died."""
