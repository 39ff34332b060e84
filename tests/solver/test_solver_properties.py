"""On random constraint graphs: order does not matter, and a solution satisfies every constraint."""

import random

import numpy as np
import pytest

from requant.ir import DType, Quantization
from requant.solver import (
    FLOAT,
    Allow,
    Anchor,
    Candidate,
    Cap,
    Couple,
    Fixed,
    Floor,
    Interval,
    Link,
    Range,
    Salience,
    ScaleProduct,
    Scheme,
    solve,
)
from requant.support.errors import ModelError

INTEGERS = [
    Candidate(DType.INT8, Scheme.ASYMMETRIC),
    Candidate(DType.INT16, Scheme.SYMMETRIC),
    Candidate(DType.UINT8, Scheme.ASYMMETRIC, power_of_two=True),
]
BIAS = Candidate(DType.INT32, Scheme.EXPLICIT)
CANDIDATES = [*INTEGERS, FLOAT, BIAS]
SEEDS = range(400)


def random_constraints(rng):
    """Couples, links and floors join any two anchors, so there are cycles of each."""
    anchors = [Anchor(f"t{i}") for i in range(rng.randint(2, 10))]

    def anchor():
        return rng.choice(anchors)

    def ends():
        return sorted(rng.choice([-1, 1, 1]) * 10 ** rng.uniform(-2, 2) for _ in range(2))

    def salience():
        return rng.choice(list(Salience))

    makers = [
        lambda: Range(anchor(), *ends(), salience(), why=""),
        lambda: Cap(anchor(), *ends(), why=""),
        lambda: Fixed(anchor(), Quantization.per_tensor(rng.choice([0.1, 1])), salience(), why=""),
        lambda: Allow(anchor(), frozenset(rng.sample(INTEGERS, rng.randint(1, 2))), why=""),
        lambda: Couple(anchor(), anchor(), why=""),
        lambda: Link(anchor(), anchor(), rng.randint(0, 2), why=""),
        lambda: Link(anchor(), anchor(), rng.randint(0, 2), rng.random() < 0.2, why="apart"),
        lambda: Floor(anchor(), rng.uniform(0, 0.5), (anchor(),), why=""),
    ]
    bias = Anchor("bias")
    return [
        *(Range(each, *ends(), why="") for each in anchors),
        *(rng.choice(makers)() for _ in range(rng.randint(0, 2 * len(anchors)))),
        Allow(bias, frozenset([BIAS]), why=""),
        ScaleProduct(bias, (anchor(), anchor()), why=""),
    ]


def outcome(constraints):
    try:
        solution = solve(constraints, CANDIDATES)
    except ModelError:
        return None
    clusters = [
        (c.anchors, c.candidate, c.quantization, set(c.deciders)) for c in solution.clusters
    ]
    return clusters, set(solution.conversions), solution.needs


def test_the_order_of_constraints_does_not_matter():
    solved = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        constraints = random_constraints(rng)
        first = outcome(constraints)
        solved += first is not None
        for _ in range(3):
            rng.shuffle(constraints)
            assert outcome(constraints) == first, seed
    assert solved > len(SEEDS) / 2


def test_a_solution_satisfies_every_constraint():
    for seed in SEEDS:
        constraints = random_constraints(random.Random(seed))
        if outcome(constraints):
            solution = solve(constraints, CANDIDATES)
            for constraint in constraints:
                assert holds(constraint, solution), (seed, constraint)


def holds(constraint, solution):
    cluster = solution[constraint.anchor]
    scale = cluster.quantization.scale
    others = [solution[anchor] for anchor in constraint.anchors[1:]]
    of_others = np.prod([each.quantization.scale for each in others])
    match constraint:
        case Allow():
            return cluster.candidate in constraint.candidates
        case Couple():
            return others == [cluster]
        case Link():
            return (others == [cluster]) != (constraint in solution.conversions)
        case ScaleProduct():
            return scale == pytest.approx(of_others, rel=1e-6)
        case Floor():
            return scale >= constraint.least * of_others * (1 - 1e-6)
        case Cap():
            return is_capped(constraint, cluster, solution)
        case _ if is_overridden(constraint, cluster):
            return True
        case Fixed():
            return cluster.quantization == constraint.quantization or cluster.raised_by
        case Range():
            wanted = constraint.ends
            if constraint.salience < Salience.TRAINED:
                wanted = wanted.clipped(solution.needs[constraint.anchor])
            return reach(cluster).holds(wanted, slack=reach(cluster).width / 100)


def reach(cluster):
    candidate = cluster.candidate
    return Interval.of_codes(cluster.quantization, candidate.lowest, candidate.highest)


def is_capped(cap, cluster, solution):
    caps = [c for c in cluster.constraints if isinstance(c, Cap) and c.anchor == cap.anchor]
    contradict = max(each.low for each in caps) > min(each.high for each in caps)
    return contradict or Interval(cap.low, cap.high).holds(solution.needs[cap.anchor])


def is_overridden(fact, cluster):
    """Only a fact that is coupled to it can override it: a link gives way instead."""
    coupled = {fact.anchor}
    couples = [each for each in cluster.constraints if isinstance(each, Couple)]
    for _ in couples:
        coupled.update(*(each.anchors for each in couples if coupled & set(each.anchors)))

    def rank(each):
        return each.salience, isinstance(each, Fixed)

    facts = [each for each in cluster.constraints if isinstance(each, Range | Fixed)]
    return any(each.anchor in coupled and rank(each) > rank(fact) for each in facts)
