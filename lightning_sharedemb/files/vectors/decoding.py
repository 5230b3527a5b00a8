"""How the bytes of text files and of binary tokens become strings."""

import re
from contextlib import suppress
from dataclasses import dataclass

ENCODING_REMEDY = "Pass the file's encoding, such as encoding='latin-1' or encoding='utf-16'."
ERRORS_REMEDY = "If only some tokens are broken, pass errors='replace' or errors='ignore'."
_LINE_END = re.compile(r"\r\n?|\n")


@dataclass(frozen=True)
class Decoding:
    """The arguments for Python's decoder, which are checked at once."""

    encoding: str = "utf-8"
    errors: str = "strict"

    def __post_init__(self) -> None:
        try:
            b" ".decode(self.encoding, "replace")
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"encoding={self.encoding!r} is not a text encoding that Python can read a file in. "
                "Give one such as 'utf-8', 'latin-1', 'cp1252' or 'utf-16'."
            ) from None
        try:
            with suppress(UnicodeDecodeError):  # Python looks a handler up only when it meets a bad byte.
                b"\xff".decode("utf-8", self.errors)
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"errors={self.errors!r} is not one of Python's handlers for decoding. "
                "Give one such as 'strict', 'replace', 'ignore' or 'surrogateescape'."
            ) from None

    @property
    def extends_ascii(self) -> bool:
        """Whether digits, spaces and line ends are the bytes that they are in ASCII. In UTF-16 they are not."""
        return b"0 1\n".decode(self.encoding, "replace") == "0 1\n"


UTF8 = Decoding()


def line_ends_before(error: UnicodeDecodeError) -> int:
    """Count the lines that end before the bad byte, in the piece of the file that was being decoded.

    A lone CR that ends the previous piece is missed, since Python holds it back to see whether LF follows.
    """
    return len(_LINE_END.findall(error.object[: error.start].decode(error.encoding, "replace")))
