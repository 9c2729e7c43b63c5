"""The processes that train one run together, each on its own device."""

import datetime
import os
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_PATIENCE = datetime.timedelta(days=30)  # the others wait for as long as the first works alone


class ProcessGroup(NamedTuple):
    """All its members must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """The value that the first member gave."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def any_rank(self, *flags: bool) -> list[bool]:
        """For each flag, whether some member has it. No device has to wait for this."""
        return list(flags) if self.size == 1 else self.total(torch.tensor(flags).int()).bool().tolist()

    def total(self, values: Tensor) -> Tensor:
        """Summed in place."""
        if self.size > 1:
            dist.all_reduce(values)
        return values


SINGLE_PROCESS = ProcessGroup()


def init_process_group() -> ProcessGroup:
    """As torchrun's variables describe it."""
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=_PATIENCE)
    return ProcessGroup(dist.get_rank(), dist.get_world_size())
