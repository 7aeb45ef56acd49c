"""Selection of the training device and the floating-point precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.errors import PipelineError


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def is_using_gpu() -> bool:
    """Return whether networks train on a GPU. A fork cannot use CUDA, so they then train in the main process."""
    return select_device().type == "cuda"


@contextmanager
def use_one_thread() -> Iterator[None]:
    """Limit torch to one thread, since its threads busy-wait and its results depend on their number."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def translate_gpu_errors() -> Iterator[None]:
    """Convert a CUDA error, such as out of memory or an unsupported GPU, to a one-line PipelineError."""
    try:
        yield
    except RuntimeError as error:  # torch's OutOfMemoryError and AcceleratorError are among these.
        if not is_using_gpu() or "CUDA" not in str(error):
            raise
        cause = str(error).splitlines()[0][:200].rstrip(".")
        raise PipelineError(f'The GPU failed: {cause}. To train on the CPU, set CUDA_VISIBLE_DEVICES="".') from None


@translate_gpu_errors()
def select_precision() -> str:
    """Return "bfloat16" if the device supports it natively, else "float32", which is faster than emulation."""
    if is_using_gpu():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return "bfloat16" if is_native else "float32"
