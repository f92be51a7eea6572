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
_FAMILY = re.compile(r"(?<!g)(?<!rtx)(?<!rtx[ _-])([vah]100|h200)(?!0)")  # not a GH200 or an RTX A1000
_MIG_SLICE = re.compile(r"\dg\.\d+gb")


def named(*names: str | None) -> Gpu | None:
    """The GPU that SLURM or CUDA calls a100_80gb or NVIDIA H100 80GB HBM3. Later names may add the size."""
    text = " ".join(name for name in names if name).lower()
    families = set(_FAMILY.findall(text))
    if len(families) != 1 or _MIG_SLICE.search(text):
        return None
    gpu = _family_member(families.pop(), text)
    if "pcie" in text:
        return gpu._replace(link_gb_s=_PCIE_GB_S)
    return gpu


def described(name: str | None, entry: GpuType, *hints: str | None) -> Gpu | None:
    """The GPU by the profile's entry, else its name. `hints`, such as the partition, never contradict the name."""
    gpu = _identify(name, entry, hints)
    if not (entry.memory_gib or entry.tflops):
        return gpu
    if gpu is None:
        gpu = _in_a100_proportions(entry.tflops)
    gpu = gpu._replace(name=name or gpu.name, tflops=entry.tflops or gpu.tflops)
    if entry.memory_gib:
        return gpu._replace(memory_gib=entry.memory_gib, or_memory_gib=None)
    return gpu


def _family_member(family: str, text: str) -> Gpu:
    if family not in _SIZES:
        return KNOWN[family]
    rest = text.replace(family, " ")
    sizes = [size for size in _SIZES[family] if re.search(rf"(?<!\d){size}(?!\d)", rest)]
    if len(sizes) == 1:
        return KNOWN[f"{family}-{sizes[0]}"]
    smaller, larger = (KNOWN[f"{family}-{size}"] for size in _SIZES[family])
    return smaller._replace(name=family, or_memory_gib=larger.memory_gib)


def _identify(name: str | None, entry: GpuType, hints: tuple[str | None, ...]) -> Gpu | None:
    if entry.like:
        return KNOWN[entry.like]
    if not name:
        return named(*hints)
    by_name = named(name)
    if by_name is None:
        return None
    return named(name, *hints) or by_name


def _in_a100_proportions(tflops: float | None) -> Gpu:
    """A stand-in for the figures that a profile does not give."""
    a100 = KNOWN["a100-40"]
    assert a100.tflops
    scale = (tflops or a100.tflops) / a100.tflops
    return Gpu(
        name="",
        memory_gib=None,
        tflops=None,
        fp32_tflops=a100.fp32_tflops * scale,
        memory_gb_s=a100.memory_gb_s * scale,
        link_gb_s=_PCIE_GB_S,
    )
