"""The memory check counts together the ranks that draw on the same memory."""

from types import SimpleNamespace

import pytest
import torch

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.trainer.base import checks
from tests.support.models import IDS, Tiny, rank
from tests.support.scenario import quiet_trainer


def check_on(uuids):
    """Each rank sees its GPU as cuda:0, and needs 60 of its 100 bytes."""
    quiet_trainer(2).fit(Tiny(), IDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=uuids[rank()]))
        patch.setattr(checks, "available_bytes", lambda device: 100)
        checks.check_memory(Control.current, torch.device("cuda", 0), 60)


def test_gpus_are_told_apart_by_their_uuid(ranks):
    ranks(2).run(check_on, "ab")
    ranks(2).fails(MemoryError, ["120 bytes", "GPU a"], check_on, "aa")
