"""The device that torch runs on: its choice, its precision, and why a GPU cannot be used."""

import contextlib
import ctypes
import operator
import platform
from collections.abc import Iterator

import torch

from prelowd_hpc.hardware import gpu_info


def default_device() -> torch.device:
    """The GPU if torch sees one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def supports_precision(precision: str, device: torch.device) -> bool:
    """Whether the hardware has instructions for matrix products in "bf16" or "fp16"."""
    if device.type == "cuda":
        return precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    return not {f"avx512_{precision}", f"amx_{precision}"}.isdisjoint(_cpuinfo_field("flags").split())


def device_name(device: torch.device) -> str:
    """The product name of the GPU or the processor, for the record of a run."""
    return (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else _cpuinfo_field("model name") or platform.machine()
    )


def _cpuinfo_field(name: str) -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
    return ""


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """A block in which float32 is the default type, products are not rounded to TF32, and cuDNN is deterministic.

    Gradients are enabled too. The caller's settings are restored afterwards.
    """
    cudnn, dtype = torch.backends.cudnn, torch.get_default_dtype()
    with contextlib.ExitStack() as undo:
        # Torch 2.9 added a setting for each backend. Once a user has set one, reading the older settings raises.
        for name in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv"):
            backend = operator.attrgetter(name)(torch.backends)
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        for name, value in {"allow_tf32": False, "deterministic": True, "benchmark": False}.items():
            with contextlib.suppress(RuntimeError):
                undo.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        for name in ("cudnn.conv", "cudnn.rnn"):
            operator.attrgetter(name)(torch.backends).fp32_precision = "ieee"
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
        undo.callback(torch.set_default_dtype, dtype)
        with torch.enable_grad():
            yield


def prepare_process(threads: int) -> None:
    """Set the threads and the memory allocator of a process that does nothing but train."""
    torch.set_num_threads(threads)
    # glibc hands freed blocks back to the system, and every step would fault their pages in again.
    with contextlib.suppress(AttributeError, OSError):
        libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 2**30)


_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


def why_gpu_is_unusable() -> str | None:
    """Why torch cannot use a GPU here, with the way out, or None if it can."""
    driver, cuda = gpu_info.driver(), torch.version.cuda
    build = f"torch {torch.__version__}"
    found = f"NVIDIA's driver is {driver}" if driver else "no driver of NVIDIA's was found"
    if not (cuda or torch.version.hip):
        return f"{build} is built for the CPU alone, and {found}. Install a build for CUDA or ROCm."
    if not torch.cuda.is_available():
        if not cuda:
            return f"{build}, built for ROCm {torch.version.hip}, sees no GPU. Check the profile's `setup`."
        needed = _OLDEST_DRIVER.get(cuda.partition(".")[0], 0)
        way_out = "Check the profile's `setup` and `gpus`."
        if driver and int(driver.partition(".")[0]) < needed:
            way_out = f"That build needs driver {needed} or later: install one for an older CUDA, such as cu126."
        return f"{build}, built for CUDA {cuda}, sees no GPU, and {found}. {way_out}"
    major, minor = torch.cuda.get_device_capability()
    built = [int(digits) for name in torch.cuda.get_arch_list() if (digits := name.partition("_")[2]).isdecimal()]
    if cuda and built and 10 * major + minor < min(built):
        return (
            f"{build}, built for CUDA {cuda}, has no code for {torch.cuda.get_device_name()} (compute capability "
            f"{major}.{minor}), and {found}. Install torch's build for CUDA 12.6, cu126, which has."
        )
    return None
