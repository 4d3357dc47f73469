"""Communication within the default `torch.distributed` process group. A lone process is rank 0 of 1."""

import torch
from torch import Tensor, distributed


def rank_count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def own_rank() -> int:
    return distributed.get_rank() if rank_count() > 1 else 0


def all_reduce(part: Tensor, device: torch.device) -> Tensor:
    """Return the sum of every rank's `part`. It is sent from `device`, since NCCL cannot send a CPU tensor."""
    if rank_count() == 1:
        return part
    total = part.to(device, copy=True)
    distributed.all_reduce(total)
    return total.to(part.device)


def all_gather(part: Tensor, device: torch.device) -> Tensor:
    """Return every rank's `part`, concatenated in rank order."""
    if rank_count() == 1:
        return part
    own = part.to(device).contiguous()
    parts = [torch.empty_like(own) for _ in range(rank_count())]
    distributed.all_gather(parts, own)
    return torch.cat(parts).to(part.device)
