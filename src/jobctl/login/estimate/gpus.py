"""The GPUs that jobctl knows, and telling from a site's names which one is meant."""

import re
from typing import NamedTuple

from jobctl.login.config.profile_schema import GpuType


class Gpu(NamedTuple):
    name: str
    memory_gib: float | None  # what CUDA can use of it
    tflops: float | None  # dense, in 16 bits
    fp32_tflops: float
    memory_gb_s: float
    link_gb_s: float  # what a collective reaches between the GPUs of a node, not the data sheet's peak
    has_bf16: bool = True
    or_memory_gib: float | None = None  # of the larger kind, where the name fits two


KNOWN = {
    gpu.name: gpu
    for gpu in (
        Gpu("v100-16", 15.7, 125, 15.7, 900, 20, has_bf16=False),
        Gpu("v100-32", 31.7, 125, 15.7, 900, 20, has_bf16=False),
        Gpu("a100-40", 39.4, 312, 19.5, 1555, 200),
        Gpu("a100-80", 79.1, 312, 19.5, 2039, 200),
        Gpu("h100", 79.1, 989, 67, 3350, 350),
        Gpu("h200", 139.7, 989, 67, 4800, 350),
    )
}
_PCIE_GB_S = 20
_SIZES = {"v100": ("16", "32"), "a100": ("40", "80")}


def named(*names: str | None) -> Gpu | None:
    """From what SLURM or CUDA calls it: a100_80gb, NVIDIA H100 80GB HBM3. The others may add the size to the first."""
    text = " ".join(filter(None, names)).lower()
    families = re.findall(r"(?<!g)(?<!rtx)(?<!rtx[ _-])([vah]100|h200)(?!0)", text)
    if len(set(families)) != 1 or re.search(r"\dg\.\d+gb", text):  # a choice of several, or a MIG slice
        return None
    family = families[0]
    sizes = [size for size in _SIZES.get(family, ()) if re.search(rf"(?<!\d){size}(?!\d)", text.replace(family, " "))]
    if family not in _SIZES:
        gpu = KNOWN[family]
    elif len(sizes) == 1:
        gpu = KNOWN[f"{family}-{sizes[0]}"]
    else:
        smaller, larger = (KNOWN[f"{family}-{size}"] for size in _SIZES[family])
        gpu = smaller._replace(name=family, or_memory_gib=larger.memory_gib)
    return gpu._replace(link_gb_s=_PCIE_GB_S) if "pcie" in text else gpu


def described(name: str | None, entry: GpuType, *hints: str | None) -> Gpu | None:
    """What the profile says counts over the name. `hints`, such as the partition, never contradict the name."""
    if entry.like:
        gpu: Gpu | None = KNOWN[entry.like]
    elif name:
        gpu = named(name) and (named(name, *hints) or named(name))
    else:
        gpu = named(*hints)
    if not (entry.memory_gib or entry.tflops):
        return gpu
    # The rest is in an A100's proportions.
    scale = (entry.tflops or 312) / 312
    gpu = gpu or Gpu("", None, None, 19.5 * scale, 1555 * scale, _PCIE_GB_S)
    gpu = gpu._replace(name=name or gpu.name, tflops=entry.tflops or gpu.tflops)
    return gpu._replace(memory_gib=entry.memory_gib, or_memory_gib=None) if entry.memory_gib else gpu
