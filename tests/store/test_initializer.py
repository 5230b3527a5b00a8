"""A table that gets its first values in blocks has the scale of a whole one."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.store import initializer

INITS = {
    "xavier": nn.init.xavier_uniform_,
    "xavier in a function": lambda rows: nn.init.xavier_normal_(rows.data, gain=2),
    "kaiming by fan_in": nn.init.kaiming_uniform_,
    "kaiming by fan_out": partial(nn.init.kaiming_normal_, mode="fan_out"),
}


@pytest.mark.parametrize("name", INITS)
def test_an_init_by_fans_has_the_scale_of_the_whole_table(name):
    with patched(initializer, _BLOCK_ELEMENTS=800):
        table = SharedEmbedding(3050, 8, init=INITS[name]).full_tensor()
    assert table.std().item() == pytest.approx(INITS[name](torch.empty(3050, 8)).std().item(), rel=0.05)


def test_an_orthogonal_init_needs_a_table_of_one_block():
    with patched(initializer, _BLOCK_ELEMENTS=800):
        rows = SharedEmbedding(100, 8, init=nn.init.orthogonal_).full_tensor()
        torch.testing.assert_close(rows.T @ rows, torch.eye(8))
        with pytest.raises(ValueError, match="needs all rows at once"):
            SharedEmbedding(101, 8, init=nn.init.orthogonal_).full_tensor()
