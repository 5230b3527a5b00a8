"""Ranks send each other tensors whose shapes and dtypes only the sender knows."""

import pytest
import torch

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.ranks.points import Point
from lightning_sharedemb.transport import messages
from tests.support.models import IDS, Tiny
from tests.support.scenario import code_paths, quiet_trainer

ROUTES = [[(0, 1), (0, 2), (2, 2), (2, 1), (1, 0)], [(1, 1)], []]


def message(sender, receiver):
    numbers = torch.arange(6 * receiver) + sender
    return [numbers % 2 == 0, numbers.view(-1, 3).T.to(torch.bfloat16), torch.tensor(sender, dtype=torch.float64)]


def swap_along_routes(like_nccl):
    quiet_trainer(3).fit(Tiny(), IDS)
    control = Control.current
    for routes in ROUTES:
        sent = {receiver: message(sender, receiver) for sender, receiver in routes if sender == control.rank}
        with code_paths(like_nccl):
            received = messages.swap(control, Point.SCORING, sent, torch.device("cpu"))
        senders = sorted(sender for sender, receiver in routes if receiver == control.rank)
        assert list(received) == senders
        torch.testing.assert_close(list(received.values()), [message(sender, control.rank) for sender in senders])


@pytest.mark.parametrize("like_nccl", [False, True])
def test_each_rank_gets_the_messages_for_it_by_rising_sender(ranks, like_nccl):
    ranks(3).run(swap_along_routes, like_nccl)
