"""Which image comes when. Everything here follows from the seed and the epoch, never from ranks or workers."""

import numpy as np

OPEN_SHARDS = 16  # streamed side by side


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


def stand_ins(count: int, seed: int, epoch: int, index: int) -> list[int]:
    """The images to try, in turn, in place of an unreadable one."""
    return np.random.default_rng([seed % 2**64, 4, epoch, index]).choice(count, min(count, 200), replace=False).tolist()
