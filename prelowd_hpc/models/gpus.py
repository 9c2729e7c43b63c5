"""Why torch cannot use a GPU that is there."""

import torch

from prelowd_hpc import cards

_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


def obstacle() -> str | None:
    """What stands in the way, with the way out."""
    driver, cuda = cards.driver(), torch.version.cuda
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
