"""One of three ranks that save a sharded tiny Llama in the ways that training scripts do."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from tests.models import tiny

WORLD = 3
GRID = torch.arange(70.0).view(7, 10)


def main(folder, rank):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=WORLD)
    mesh = init_device_mesh("cpu", (WORLD,))

    def chunked(tensor):
        """What FullyShardedDataParallel puts in a sharded state dict."""
        return _create_chunk_sharded_tensor(tensor, rank, WORLD, 1, dist.group.WORLD, GRID.device)

    model = tiny()
    whole = {**model.state_dict(), "few_rows": GRID[:2]}
    torch.save({k: chunked(v) for k, v in whole.items()}, folder / f"sharded_{rank}.pt")
    torch.save({"w": chunked(GRID)}, folder / f"chunked_{rank}.pt")

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    weights, moments = get_state_dict(model, torch.optim.AdamW(model.parameters(), lr=0))
    dcp.save({"app": {"model": weights, "optim": moments}, "step": 7}, checkpoint_id=folder / "dcp")
    few_rows = distribute_tensor(GRID[:2], mesh, [Shard(0)])
    torch.save({"model": {**weights, "few_rows": few_rows}}, folder / f"dtensor_{rank}.pt")

    placed = {
        "columns": distribute_tensor(GRID, mesh, [Shard(1)]),
        "copied": distribute_tensor(GRID, mesh, [Replicate()]),
        "parameter": torch.nn.Parameter(distribute_tensor(GRID, mesh, [Shard(0)])),
    }
    dcp.save(placed, checkpoint_id=folder / "placed")
    torch.save(placed, folder / f"placed_{rank}.pt")
    for name, placement in {
        "partial": Partial(),
        "strided": _StridedShard(0, split_factor=2),
    }.items():
        tensor = DTensor.from_local(GRID[:6], mesh, [placement], shape=(18, 10), stride=(10, 1))
        torch.save({"w": tensor}, folder / f"{name}_{rank}.pt")
    backwards = DeviceMesh("cpu", [2, 1, 0])
    tensor = DTensor.from_local(GRID, backwards, [Shard(0)])
    torch.save({"w": tensor}, folder / f"reversed_{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
