import gc
import io

import torch

from torchfit._fast.recorder import Recorder


def test_a_saved_buffer_stays_writable_through_a_collection():
    buffer = torch.zeros(2)
    torch.save(buffer, io.BytesIO())
    recorder = Recorder([], [buffer])
    gc.collect()
    assert recorder.memory_of(buffer) in recorder.writable
