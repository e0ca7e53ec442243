"""The memory that a forked worker writes a result into, and in which its caller and a GPU then read it.

A slot is an anonymous memory file. The limit of /dev/shm does not count it, and it vanishes with the last process. A
result's large arrays are views of its slot, so the slot is filled again only when the last of them is gone.
"""

import contextlib
import os
import pickle
import weakref
from typing import Any, BinaryIO

import numpy as np
import torch

LARGE_BYTES = 2**16  # smaller arrays are copied, so that keeping a batch's labels does not keep its slot
MOST_LENT = 4  # a caller that keeps more results than this gets copies, so that the slots stay few
ALIGNMENT = 64


def write_result(result: Any, slot_file: BinaryIO) -> list[slice]:
    """Where its parts now lie: first the pickle, then each large array."""
    arrays: list[memoryview] = []

    def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
        is_small = buffer.raw().nbytes < LARGE_BYTES
        if not is_small:
            arrays.append(buffer.raw())
        return is_small

    pickled = pickle.dumps(result, protocol=5, buffer_callback=stays_in_the_pickle)
    spans, start = [], 0
    for part in (memoryview(pickled), *arrays):
        slot_file.seek(start)
        end = start + slot_file.write(part)
        spans.append(slice(start, end))
        start = end + -end % ALIGNMENT
    return spans


class Slot:
    def __init__(self, pin: bool) -> None:
        self.file = os.memfd_create("diptych-batch")
        self.memory = torch.empty(0, dtype=torch.uint8)  # the file, mapped
        self.pin = pin
        self.is_pinned = False
        self.lent: weakref.ref[np.ndarray] | None = None  # alive for as long as any array of its result
        self.last_copy: torch.cuda.Event | None = None

    def lend(self, size: int) -> np.ndarray:
        if size > len(self.memory):
            self._unpin()
            # Unlike Python's mmap this keeps no second descriptor open, of which a hundred workers would run out.
            self.memory = torch.from_file(f"/proc/self/fd/{self.file}", shared=True, size=size, dtype=torch.uint8)
            self.is_pinned = self.pin and _pin_in_place(self.memory)
        content = self.memory.numpy()
        self.lent = weakref.ref(content)
        self.last_copy = None
        return content

    def is_in_use(self) -> bool:
        """By the caller, or by a copy to the GPU that the caller began before letting go. It never waits."""
        if self.lent and self.lent() is not None:
            return True
        if self.is_pinned and self.last_copy is None:
            self.last_copy = torch.cuda.current_stream().record_event()  # which also waits for the copying stream
        return self.last_copy is not None and not self.last_copy.query()

    def close(self) -> None:
        """Arrays that were lent stay valid."""
        os.close(self.file)
        self._unpin()

    def _unpin(self) -> None:
        if self.is_pinned:
            self.is_pinned = False
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(self.memory.data_ptr())


def _pin_in_place(memory: torch.Tensor) -> bool:
    """False where the driver refuses. The loader then copies each batch into memory that torch has pinned."""
    has_failed = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    if has_failed:
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")  # CUDA reports the refusal once more, at the next kernel
    return not has_failed


class Slots:
    """As many as are needed at once, shared by all workers."""

    def __init__(self, pin: bool) -> None:
        self.pin = pin
        self.all: list[Slot] = []
        self.free: list[Slot] = []
        self.lent: list[Slot] = []

    def take(self) -> Slot:
        self._take_back()
        if self.free:
            return self.free.pop()
        self.all.append(Slot(self.pin))
        return self.all[-1]

    def read_result(self, slot: Slot, spans: list[slice]) -> Any:
        self._take_back()
        content = slot.lend(spans[-1].stop)
        if len(self.lent) >= MOST_LENT:
            content = content.copy()
        self.lent.append(slot)
        pickled, *arrays = (content[span].data for span in spans)
        return pickle.loads(pickled, buffers=arrays)

    def close(self) -> None:
        self.free, self.lent = [], []
        while self.all:
            self.all.pop().close()

    def _take_back(self) -> None:
        returned = [slot for slot in self.lent if not slot.is_in_use()]
        self.lent = [slot for slot in self.lent if slot not in returned]
        self.free += returned
