"""What a wire does."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """What has arrived."""

    MESSAGE = 0
    """For this rank."""
    NOTICE = 1
    """For all ranks."""
    END = 2
    """The rank has closed its end, after all that it sent."""
    SILENCE = 3
    """The rank's host has stopped answering."""


class Arrival(NamedTuple):
    """Something that has come over a wire, from or about ``rank``. Those from one rank keep their order."""

    rank: int
    kind: Kind
    body: bytes = b""


class Wire(ABC):
    """One rank's connections. Sending never blocks. Only :meth:`wait_for_deaths` may run beside the other methods."""

    @abstractmethod
    def send(self, rank: int, body: bytes) -> None:
        """Send a message to a rank that is a partner in meetings."""

    @abstractmethod
    def tell_all(self, body: bytes) -> None:
        """Send a notice to every other rank."""

    @abstractmethod
    def receive(self, seconds: float) -> list[Arrival]:
        """Whatever has arrived. If nothing has, it waits up to ``seconds``."""

    @abstractmethod
    def is_sending(self, rank: int) -> bool:
        """Whether a message would stall unless this rank goes on calling :meth:`receive`."""

    @abstractmethod
    def wait_for_deaths(self, seconds: float) -> set[int]:
        """The ranks that have exited or fallen silent. If there are none, it waits up to ``seconds``."""

    @abstractmethod
    def close(self) -> None:
        """Finish sending, if that is quick. To the other ranks it is as if this one had died."""

    @abstractmethod
    def forget(self) -> None:
        """In a forked child, which must leave the connections to its parent."""
