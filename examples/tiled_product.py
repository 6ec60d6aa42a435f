"""One process multiplies two matrices, and its kernel sends each tile to another process as the tile ends.

It needs Triton, and a GPU from Hopper on. The two processes share the GPU, so their kernels run side by side
only under MPS: start `nvidia-cuda-mps-control -d` first. Without MPS they take turns.
"""

import multiprocessing
from multiprocessing.connection import Connection

import crossdock
import torch
import triton
import triton.language as tl
from crossdock.device import DeviceChannel
from crossdock.device import triton as device
from triton.tools.tensor_descriptor import TensorDescriptor

# The result is stored tile by tile, so that a tile is one range of bytes.
TILE_ROWS, TILE_COLUMNS = tl.constexpr(128), tl.constexpr(256)
TILE_ITEMS = tl.constexpr(128 * 256)
TILE_BYTES = tl.constexpr(2 * 128 * 256)
STEP = tl.constexpr(64)


@triton.jit
def product_kernel(
    a: tl.tensor, b: tl.tensor, tiles: tl.tensor, across: tl.tensor, inner: tl.tensor, handle: tl.tensor
) -> None:
    # Tiles end roughly in the order of their programs. They lie in that order too, so that their puts merge.
    row, column = tl.program_id(0) // across, tl.program_id(0) % across
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for at in range(0, inner, STEP):
        total = tl.dot(a.load([row * TILE_ROWS, at]), b.load([column * TILE_COLUMNS, at]).T, total)
    tile = tl.program_id(0).to(tl.int64)
    items = tl.arange(0, TILE_ROWS)[:, None] * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    tl.store(tiles + tile * TILE_ITEMS + items, total.to(tl.bfloat16))
    if handle is not None:
        # The tile goes to the same place at peer 0, and raises the signal of its row of tiles.
        device.put_signal(handle, 0, tile * TILE_BYTES, tile * TILE_BYTES, TILE_BYTES, row)


@triton.jit
def untile_kernel(tiles: tl.tensor, matrix: tl.tensor, across: tl.tensor, handle: tl.tensor) -> None:
    """Each program waits for one row of tiles, and copies it into an ordinary matrix."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE_COLUMNS)
    if device.wait(handle, row, across):
        for column in range(across):
            for line in range(TILE_ROWS):
                items = tl.load(tiles + (row * across + column) * TILE_ITEMS + line * TILE_COLUMNS + columns)
                start = ((row * TILE_ROWS + line) * across + column) * TILE_COLUMNS
                tl.store(matrix + start + columns, items)


def empty_tiles(rows: int, columns: int) -> torch.Tensor:
    """`rows` must be a multiple of 128, and `columns` one of 256."""
    shape = rows // TILE_ROWS.value, columns // TILE_COLUMNS.value, TILE_ROWS.value, TILE_COLUMNS.value
    return torch.zeros(shape, dtype=torch.bfloat16, device="cuda")


def multiply(a: torch.Tensor, b: torch.Tensor, tiles: torch.Tensor, channel: DeviceChannel | None) -> None:
    """Computes `a @ b.T`, whose inner dimension is a multiple of 64. With a channel, it sends the tiles."""
    down, across = tiles.shape[:2]
    handle = channel.handle if channel else None
    left = TensorDescriptor.from_tensor(a, [TILE_ROWS.value, STEP.value])
    right = TensorDescriptor.from_tensor(b, [TILE_COLUMNS.value, STEP.value])
    product_kernel[(down * across,)](
        left, right, tiles, across, a.shape[1], handle, num_warps=8, num_stages=4
    )


ROWS, COLUMNS, INNER = 8192, 4096, 256


def inputs() -> tuple[torch.Tensor, torch.Tensor]:
    """The items are -1, 0 and 1, so that every sum is exact."""
    torch.manual_seed(0)
    a, b = (torch.randint(-1, 2, (rows, INNER), device="cuda").bfloat16() for rows in (ROWS, COLUMNS))
    return a, b


def send(pipe: Connection) -> None:
    a, b = inputs()
    tiles = empty_tiles(ROWS, COLUMNS)
    with (
        crossdock.Endpoint("sender", listen="127.0.0.1") as endpoint,
        DeviceChannel(endpoint, tiles) as channel,
    ):
        peer = channel.add_peer(*pipe.recv())
        multiply(a, b, tiles, channel)
        channel.check()  # It waits for the kernel and its puts, and raises if one has failed.
        pipe.send(channel.path(peer))


def receive(pipe: Connection) -> None:
    tiles = empty_tiles(ROWS, COLUMNS)
    down, across = tiles.shape[:2]
    matrix = torch.zeros((ROWS, COLUMNS), dtype=torch.bfloat16, device="cuda")
    with (
        crossdock.Endpoint("receiver", listen="127.0.0.1") as endpoint,
        DeviceChannel(endpoint, tiles, signals=down, timeout=60) as channel,
    ):
        pipe.send((endpoint.export(tiles), channel.signals_ticket))
        untile_kernel[(down,)](tiles, matrix, across, channel.handle)
        channel.check()
        path = pipe.recv()
    a, b = inputs()
    verdict = "right" if torch.equal(matrix, a @ b.T) else "wrong"
    print(f"{down * across} tiles came by {path}, and the product is {verdict}")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    sender = multiprocessing.get_context("spawn").Process(target=send, args=(theirs,))
    sender.start()
    theirs.close()
    receive(ours)
    sender.join()
