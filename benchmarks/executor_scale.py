"""Time how soon the executor is ready, and how it gains from a second thread.

Readiness is from `import requant` to an `Executor`, in a new process: imports count.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial

from executor import INT8_MODELS, least_times, processor, random_codes

import requant

READY = """
import sys, time
start = time.perf_counter()
import requant
requant.Executor(sys.argv[1], like="tflite-micro", threads=1)
print(time.perf_counter() - start)
"""


def seconds_to_ready(path, cache):
    command, variables = [sys.executable, "-c", READY, path], os.environ | {"REQUANT_CACHE": cache}
    return float(subprocess.run(command, env=variables, capture_output=True, check=True).stdout)


def cold_and_cached(path):
    with tempfile.TemporaryDirectory() as cache:
        return seconds_to_ready(path, cache), seconds_to_ready(path, cache)


def gain_from_two_threads(path, rounds):
    samples = random_codes(path).repeat(8, axis=0)
    executors = (requant.Executor(path, like="tflite-micro", threads=count) for count in (1, 2))
    one, two = least_times([partial(each.run, samples) for each in executors], rounds)
    return one / two


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(f"{processor()}\n\n| Model | Cold, s | Cached, s | Two threads |\n|---|---|---|---|")
    for name in ("ResNet-8", "MobileNetV2"):
        path = INT8_MODELS[name](None)
        cold, cached = map(min, zip(*(cold_and_cached(path) for _ in range(rounds)), strict=True))
        print(f"| {name} | {cold:.2f} | {cached:.2f} | {gain_from_two_threads(path, rounds):.2f} |")


if __name__ == "__main__":
    main()
