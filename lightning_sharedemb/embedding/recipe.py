"""The names under which version 0.1 pickled the first values of a table."""

from lightning_sharedemb.embedding.initializer import FileRows
from lightning_sharedemb.embedding.initializer import Initializer as Recipe

__all__ = ["FileRows", "Recipe"]
