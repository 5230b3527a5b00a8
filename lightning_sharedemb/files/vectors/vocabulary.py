"""The ``tokens`` that a caller gives, which name the rows of a table."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_sharedemb.files.vectors.reporting import quote

Tokens = Sequence[str] | Mapping[str, int]

_REMEDY = "Give a list of the tokens in the order of their ids, or a dict from each token to its id."


def in_order_of_ids(tokens: Tokens, keys: Iterable[int] | None = None) -> Sequence[str]:
    """Return the token of each row. Whatever leaves that in doubt is a ``ValueError``.

    The rows of a keyed table have the ids ``keys``, and a dict may also hold ids that have no row there.
    """
    if isinstance(tokens, str | bytes):
        raise ValueError(f"tokens is a {type(tokens).__name__}. {_REMEDY}")
    ordered = _by_id(tokens, keys) if isinstance(tokens, Mapping) else _by_position(tokens)
    for index, token in enumerate(ordered):
        if not isinstance(token, str):
            raise ValueError(f"In tokens, token {index}, {quote(token)}, is of type {type(token).__name__}. {_REMEDY}")
    return ordered


def _by_id(ids: Mapping[str, int], keys: Iterable[int] | None) -> list[str]:
    found: dict[int, str] = {}
    for token, given in ids.items():
        try:
            row = operator.index(given)
        except TypeError:
            raise ValueError(f"tokens maps {quote(token)} to {quote(given)}, which is not an id. {_REMEDY}") from None
        if row in found:
            raise ValueError(f"tokens gives the id {row} to both {quote(found[row])} and {quote(token)}. {_REMEDY}")
        found[row] = token
    try:
        return [found[row] for row in (range(len(found)) if keys is None else keys)]
    except KeyError as error:
        raise ValueError(
            f"In tokens, no token has the id {error.args[0]}, and each row needs one. Add a token for each unused id to"
            " the dict, such as '<pad>'."
        ) from None


def _by_position(tokens: Any) -> Sequence[str]:
    """An array counts too. A set, a dict's keys or a pandas Series that has been sorted does not."""
    if isinstance(tokens, Sequence):
        return tokens
    try:
        ordered = [tokens[index] for index in range(len(tokens))]
        if ordered == list(tokens):
            return ordered
    except (TypeError, LookupError, ValueError):
        pass
    raise ValueError(f"tokens is a {type(tokens).__name__}, whose order need not be that of the ids. {_REMEDY}")
