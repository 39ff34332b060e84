"""The real runtimes that vouch for our arithmetic, each in a child process, as it can abort."""

from requant.support.processes import RuntimeFailedError, call_in_child
from requant.targets.judges.tflite import LITERT_JUDGE, MICRO_JUDGE, TFLiteLibrary

__all__ = ["LITERT_JUDGE", "MICRO_JUDGE", "RuntimeFailedError", "TFLiteLibrary", "call_in_child"]
