"""The machine that this process runs on."""

import ctypes
import platform
import sys
import sysconfig

_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # Linux's <elf.h> and <asm/hwcap.h>
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43  # Windows's <winnt.h>


def architecture() -> str:
    """That of this Python and its packages, in LLVM's words, such as x86_64 or aarch64."""
    # Windows on Arm also runs Pythons for x86-64, and there `platform` tells of the hardware.
    name = sysconfig.get_platform() if sys.platform == "win32" else platform.machine()
    name = name.lower().removeprefix("win-")
    return _ALIASES.get(name, name)


def has_arm_dot_product() -> bool:
    """Whether this Arm64 processor has `sdot`. Only the system may read the register that tells."""
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    if sys.platform == "win32":
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return bool(is_present(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE))
    return sys.platform == "darwin"  # every Mac with an Arm processor has it
