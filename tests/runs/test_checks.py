"""The memory check counts together the ranks that draw on the same memory."""

from types import SimpleNamespace

import pytest
import torch

from lightning_sharedemb.ranks.control import Control
from lightning_sharedemb.runs import checks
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


def room_on(uuids, given, held, trained):
    """GPU a has 1,000 bytes free, and GPU b 2,000."""
    quiet_trainer(2).fit(Tiny(), IDS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=uuids[rank()]))
        patch.setattr(checks, "available_bytes", lambda device: {"a": 1000, "b": 2000}[uuids[rank()]])
        return checks.bytes_for_tables(Control.current, torch.device("cuda", 0), given, held, trained)


def test_all_ranks_give_tables_what_the_fullest_gpu_has_left_after_a_reserve(ranks):
    for arguments, expected in [
        (("ab", None, 0, 0), 800),
        (("ba", None, 500, 10), 1170),
        (("ab", None, 0, 400), 500),
        (("bb", None, 250, 10), 970),
        (("ab", 5e3, 0, 400), 5000),
        (("aa", 600, 0, 0), 300),
    ]:
        assert ranks(2).run(room_on, *arguments) == [expected] * 2, arguments
