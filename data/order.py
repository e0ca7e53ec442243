"""Which image comes when. Everything here follows from the seed and the epoch, never from ranks or workers."""

import numpy as np

OPEN_SHARDS = 16  # streamed side by side
WINDOW_BYTES = 256 << 20  # of Parquet row groups, shuffled together


def shuffled_order(count: int, seed: int, epoch: int) -> np.ndarray:
    order = np.arange(count, dtype=np.int32)
    np.random.default_rng([seed % 2**64, 2, epoch]).shuffle(order)
    return order


def streamed_order(shard_of_image: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Shards in random order, some at a time, randomly interleaved. Each is read forwards from a random image, and
    wraps around once, so that even a single shard gives new batches and a new remainder every epoch."""
    rng = np.random.default_rng([seed % 2**64, 3, epoch])
    by_shard = np.argsort(shard_of_image, kind="stable").astype(np.int32)
    shards = np.split(by_shard, np.flatnonzero(np.diff(shard_of_image[by_shard])) + 1)
    parts = []
    for chosen in np.array_split(rng.permutation(len(shards)), -(-len(shards) // OPEN_SHARDS)):
        runs = [np.roll(shards[number], rng.integers(len(shards[number]))) for number in chosen]
        turns = rng.permutation(np.repeat(np.arange(len(runs), dtype=np.int8), [len(run) for run in runs]))
        part = np.empty(len(turns), np.int32)
        part[np.argsort(turns, kind="stable")] = np.concatenate(runs)
        parts.append(part)
    return np.concatenate(parts)


def windowed_order(block_of_image: np.ndarray, block_bytes: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """For images in blocks that can only be read whole: the blocks in random order, as many at a time as fit in
    memory, and the images of those fully shuffled. Data that fits at once gets `shuffled_order`."""
    blocks = np.random.default_rng([seed % 2**64, 6, epoch]).permutation(len(block_bytes))
    window_of_block = np.empty(len(blocks), np.int64)
    window_of_block[blocks] = (np.cumsum(block_bytes[blocks]) - block_bytes[blocks]) // WINDOW_BYTES
    order = shuffled_order(len(block_of_image), seed, epoch)
    return order[np.argsort(window_of_block[block_of_image[order]], kind="stable")]


def stand_ins(count: int, seed: int, epoch: int, index: int) -> list[int]:
    """The images to try, in turn, in place of an unreadable one."""
    return np.random.default_rng([seed % 2**64, 4, epoch, index]).choice(count, min(count, 200), replace=False).tolist()
