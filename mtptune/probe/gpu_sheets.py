"""The memory of NVIDIA's cards by their data sheets. nvidia-smi gives a clock at most, and no bus width."""

import re
from typing import NamedTuple

from mtptune.probe.profile import Gpu

_SIZE_TOLERANCE = 0.1  # a report leaves out what ECC and the firmware take, which is up to a sixteenth


class _Sheet(NamedTuple):
    name: str
    gib: int  # tells apart the cards that share a name
    bus_bits: int
    peak_gbs: float | None  # None where the card was sold with memory of several speeds


# fmt: off
_SHEETS = [_Sheet(*row) for row in (
    ("GTX 1070", 8, 256, 256), ("GTX 1080", 8, 256, None), ("GTX 1080 Ti", 11, 352, 484),
    ("GTX 1660 SUPER", 6, 192, 336), ("GTX 1660 Ti", 6, 192, 288),
    ("RTX 2060", 6, 192, 336), ("RTX 2060", 12, 192, 336), ("RTX 2060 SUPER", 8, 256, 448),
    ("RTX 2070", 8, 256, 448), ("RTX 2070 SUPER", 8, 256, 448), ("RTX 2080", 8, 256, 448),
    ("RTX 2080 SUPER", 8, 256, 496), ("RTX 2080 Ti", 11, 352, 616), ("TITAN RTX", 24, 384, 672),
    ("RTX 3060", 8, 128, 240), ("RTX 3060", 12, 192, 360), ("RTX 3060 Ti", 8, 256, None),
    ("RTX 3070", 8, 256, 448), ("RTX 3070 Ti", 8, 256, 608), ("RTX 3080", 10, 320, 760),
    ("RTX 3080", 12, 384, 912), ("RTX 3080 Ti", 12, 384, 912), ("RTX 3090", 24, 384, 936),
    ("RTX 3090 Ti", 24, 384, 1008),
    ("RTX 4060", 8, 128, 272), ("RTX 4060 Ti", 8, 128, 288), ("RTX 4060 Ti", 16, 128, 288),
    ("RTX 4070", 12, 192, None), ("RTX 4070 SUPER", 12, 192, 504), ("RTX 4070 Ti", 12, 192, 504),
    ("RTX 4070 Ti SUPER", 16, 256, 672), ("RTX 4080", 16, 256, 717), ("RTX 4080 SUPER", 16, 256, 736),
    ("RTX 4090", 24, 384, 1008),
    ("RTX 5060", 8, 128, 448), ("RTX 5060 Ti", 8, 128, 448), ("RTX 5060 Ti", 16, 128, 448),
    ("RTX 5070", 12, 192, 672), ("RTX 5070 Ti", 16, 256, 896), ("RTX 5080", 16, 256, 960),
    ("RTX 5090", 32, 512, 1792),
    ("RTX A4000", 16, 256, 448), ("RTX A5000", 24, 384, 768), ("RTX A6000", 48, 384, 768),
    ("RTX 4000 SFF Ada Generation", 20, 160, 280), ("RTX 4000 Ada Generation", 20, 160, 360),
    ("RTX 6000 Ada Generation", 48, 384, 960), ("RTX PRO 6000 Blackwell Workstation Edition", 96, 512, 1792),
    ("P4", 8, 256, 192), ("P40", 24, 384, 346), ("P100-PCIE-16GB", 16, 4096, 732), ("T4", 16, 256, 320),
    ("V100-PCIE-16GB", 16, 4096, 900), ("V100-PCIE-32GB", 32, 4096, 900),
    ("V100-SXM2-16GB", 16, 4096, 900), ("V100-SXM2-32GB", 32, 4096, 900),
    ("A10", 24, 384, 600), ("A40", 48, 384, 696), ("L4", 24, 192, 300), ("L40", 48, 384, 864),
    ("L40S", 48, 384, 864), ("A100-PCIE-40GB", 40, 5120, 1555), ("A100-SXM4-40GB", 40, 5120, 1555),
    ("A100 80GB PCIe", 80, 5120, 1935), ("A100-SXM4-80GB", 80, 5120, 2039),
    ("H100 PCIe", 80, 5120, 2000), ("H100 80GB HBM3", 80, 5120, 3350), ("H200", 141, 6016, 4800),
)]
# fmt: on


def with_peak(gpu: Gpu, clock_mhz: int | None = None, bus_bits: int | None = None) -> Gpu:
    """`gpu` with its peak bandwidth, from what the driver said and else from the data sheet."""
    sheets = _sheets_of(gpu)
    source, widths = ("driver", {bus_bits}) if bus_bits else ("data sheet", {s.bus_bits for s in sheets})
    if clock_mhz:
        # Two transfers for each tick of the clock that the driver reports.
        peaks: set[float | None] = {round(bits / 8 * clock_mhz * 2 / 1000, 1) for bits in widths}
    else:
        source, peaks = "data sheet", {sheet.peak_gbs and float(sheet.peak_gbs) for sheet in sheets}
    if len(peaks) != 1 or None in peaks:
        return gpu
    return gpu.model_copy(update={"peak_gbs": peaks.pop(), "peak_from": source})


def _sheets_of(gpu: Gpu) -> list[_Sheet]:
    """The whole name must match: a laptop's card, or a name that a table cut short, is another card."""
    name = re.sub(r"^(nvidia )?(geforce |tesla )?", "", (gpu.name or "").lower())
    return [
        sheet
        for sheet in _SHEETS
        if sheet.name.lower() == name
        and (not gpu.vram_mib or abs(gpu.vram_mib / 1024 / sheet.gib - 1) <= _SIZE_TOLERANCE)
    ]
