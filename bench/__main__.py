import argparse
import re

import jax

from bench import nist, pairs, race, rules, step
from bench.runner import measure_here, run_case, table

SUITES = {
    "step": step.SUITE,
    "race": race.SUITE,
    "pairs": pairs.SUITE,
    "rules": rules.SUITE,
    "nist": nist.SUITE,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description="See docs/benchmarks.md.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--cases", default="", help="only cases that match this regular expression")
    parser.add_argument("--solvers", default="", help="likewise for solvers")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each process")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()

    suite = SUITES[options.suite]
    if options.child:
        case, solver, seed = options.child
        measure_here(suite, case, solver, int(seed))
        return

    print(f"JAX {jax.__version__}")
    for case in filter(re.compile(options.cases).search, suite.cases):
        solvers = list(filter(re.compile(options.solvers).search, suite.solvers(case)))
        seeds = options.seeds if suite.is_seeded else 1
        results = run_case(options.suite, case, solvers, seeds, options.timeout)
        print(f"\n### {case}\n\n{table(suite, results)}", flush=True)


main()
