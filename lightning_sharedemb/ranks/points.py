"""The points at which ranks meet."""

from enum import Enum
from typing import NamedTuple

from typing_extensions import override


class Point(Enum):
    """A place in the code at which ranks meet. They compare the names. The sentences are for errors only."""

    SET_UP = "the set-up"
    PROCESS_GROUP = "the creation of a process group"
    MEMORY_CHECK = "the memory check"
    ALLOCATION = "the allocation"
    FIRST_VALUES = "the first values"
    WEIGHTS = "the copying of weights"
    BUFFERS = "the copying of buffers"
    EXTRA_STATE = "the copying of extra state"

    EPOCH_START = "the start of an epoch"
    LOADER_LENGTHS = "the start of a pass over the loaders"
    SAMPLE_ORDER = "the order of the samples"
    NEXT_BATCH = "the next batch"
    BATCH_START = "the start of a training batch"
    BATCH_END = "the end of a training batch"
    EPOCH_END = "the end of a training epoch"
    CLOCK = "the clock"
    EVALUATION_END = "the end of an evaluation epoch"
    VALIDATION_END = "the end of validation"
    MONITOR = "a scheduler's reading"
    LOGGED_VALUES = "the sharing of logged values"

    LOOKUP = "a lookup"
    ROWS = "an exchange of rows"
    SCORING = "the scoring"
    EXCHANGE = "the gradient exchange"
    DENSE_SUM = "the sum of dense gradients"
    DENSE_SUM_END = "the end of the sum of dense gradients"
    SPARSE_SUM = "the sum of a sparse gradient"
    GRADIENT_SYNC = "gradient_sync"
    NORMS = "the norms of the gradients"
    FREEZING = "the freezing of shared parameters"
    CLEARING = "the clearing of shared gradients"
    MAX_NORM = "the rows that max_norm changed"
    UPDATE = "the update"
    UPDATE_END = "the end of the update"

    BARRIER = "a barrier"
    DECISION = "a decision of all ranks"
    BROADCAST = "broadcast()"
    BROADCAST_OBJECT = "strategy.broadcast()"
    ALL_REDUCE = "all_reduce()"
    ALL_GATHER = "all_gather()"
    REDUCTION = "a reduction (such as self.log(sync_dist=True))"
    BATCH_NORM = "the BatchNorm statistics"
    BACKWARD = "the backward"
    METRIC = "compute()"
    STATISTICS_SYNC = "StatisticsSync"
    GRADIENT_NORM = "the norm of the gradient"
    WHOLE_GRADIENT = "a use of the whole gradient"
    WRITE = "a write to the rows"
    OLD_VALUES = "a read of values from before a write"
    FULL_TENSOR = "full_tensor()"
    TO_PLAIN = "to_plain()"
    NEAREST = "nearest()"
    SAVE_VECTORS = "save_vectors()"

    SAVE = "trainer.save_checkpoint()"
    STATE = "a checkpoint or the end of the run"
    CHECKPOINT = "a checkpoint"
    LOAD = "the loading of a checkpoint"
    CHECKPOINT_PATHS = "the paths of the checkpoints"
    CLEAN_UP = "the clean-up after an error"
    RETURN = "the return of the weights"
    RUN_END = "the end of the run"
    SCRIPT_END = "the end of its script"

    def of(self, subject: str) -> "Topic":
        return Topic(self, subject)

    @override
    def __str__(self) -> str:
        return self.value


class Topic(NamedTuple):
    """A point, and the table, model or value that it concerns, so that ranks at different ones do not mix them."""

    point: Point
    subject: str

    @override
    def __str__(self) -> str:
        return f"{self.point} of {self.subject}" if self.subject else str(self.point)


Where = Point | Topic
