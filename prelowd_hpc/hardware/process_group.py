"""The processes that train one model together by data parallelism, each on its own device."""

import datetime
import os
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_TIMEOUT = datetime.timedelta(days=30)  # the others wait for as long as the first works alone


class ProcessGroup(NamedTuple):
    """This process's rank among `size`. The methods are collective: all ranks must call them in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Return the value that rank 0 gave."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def any_rank(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has set it. It runs on the host, so no GPU has to wait."""
        return list(flags) if self.size == 1 else self.total(torch.tensor(flags).int()).bool().tolist()

    def total(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place (an all-reduce)."""
        if self.size > 1:
            dist.all_reduce(values)
        return values


SINGLE_PROCESS = ProcessGroup()


def init_process_group() -> ProcessGroup:
    """Join the group that torchrun's environment variables describe, and select this rank's GPU if there is one."""
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=_TIMEOUT)
    return ProcessGroup(dist.get_rank(), dist.get_world_size())
