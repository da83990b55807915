"""The benchmarks' simulated processes, in which open cases are hard to distinguish from finished ones."""

import random
import runpy

from helpers import ROOT, make_log

simulate_cases = runpy.run_path(ROOT / "benchmarks" / "processes.py")["simulate_cases"]


def simulate(name, seed=1, cases=800):
    """Return the complete log, in which every case has ended."""
    return make_log(simulate_cases(name, random.Random(seed), cases))
