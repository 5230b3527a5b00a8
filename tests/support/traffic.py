"""Count what one rank sends in a training step."""

from collections import Counter

import torch
import torch.distributed as dist

from lightning_sharedemb import SharedEmbedding
from lightning_sharedemb.base.patching import patched
from lightning_sharedemb.ranks.links import Links
from tests.support.models import Tiny
from tests.support.scenario import Loader, quiet_trainer

_STEPS = 4


def of_a_step(size, hosts, transport, lookups=1):
    """Meetings, their messages and bytes, and the all-to-alls that carry counts, ids, rows and gradients."""
    counts, marks = Counter(), []

    def counting_meeting(links, *arguments):
        def send(rank, body, original=links.wire.send):
            counts.update({"messages": 1, "bytes": len(body)})
            original(rank, body)

        counts["meetings"] += 1
        with patched(links.wire, send=send):
            return combine(links, *arguments)

    def counted(original):
        def call(*arguments, **options):
            counts["all-to-alls"] += 1
            return original(*arguments, **options)

        return call

    def step(self, batch, _):
        marks.append(counts.copy())
        return sum(self.loss(batch) for _ in range(lookups))

    combine = Links.combine
    model = Tiny(SharedEmbedding(1000, 3), training_step=step)
    with (
        patched(Links, combine=counting_meeting, swap=counted(Links.swap)),
        patched(dist, all_to_all_single=counted(dist.all_to_all_single)),
    ):
        trainer = quiet_trainer(size // hosts, {"transport": transport}, num_nodes=hosts)
        trainer.fit(model, Loader(*[torch.arange(1000)] * _STEPS))
    return marks[-1] - marks[-2]
