"""Time how the executor gains from a second thread."""

import argparse
from functools import partial

import numpy as np
from executor import INT8_MODELS, least_times, peak_loop, processor, random_codes

import requant
from requant.backends.llvm.jit import choose_instruction_set
from requant.runtime.batches import deal


def gains_from_two_threads(path, count, rounds):
    """The executor's, and that of a bare loop beside it, which is all that the machine offers.

    Each is the median of the rounds' own ratios. The least times would come from different moments:
    on a shared host, one core is undisturbed far more often than two are.
    """
    samples = random_codes(path, count)
    executors = (requant.Executor(path, like="litert", threads=each) for each in (1, 2))
    peak, _ = peak_loop(choose_instruction_set())
    jobs = [partial(each.run, samples) for each in executors]
    jobs += (partial(deal, lambda share: [peak() for _ in share], 512, each) for each in (1, 2))
    times = np.array([least_times(jobs, 1) for _ in range(rounds)])
    return np.median(times[:, ::2] / times[:, 1::2], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    print(f"{processor()}\n\n| Model | Two threads | A bare loop's |")
    print("|---|---|---|")
    for name, count in (("ResNet-8", 512), ("MobileNetV2", 32)):
        figures = gains_from_two_threads(INT8_MODELS[name](None), count, rounds)
        print(f"| {name} |", *(f"{each:.2f} |" for each in figures))


if __name__ == "__main__":
    main()
