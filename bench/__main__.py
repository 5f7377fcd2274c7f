import argparse
import json
import re
from pathlib import Path

import jax

from bench import (
    accuracy,
    bounded,
    compiling,
    cross_validation,
    equations,
    first_call,
    many_fits,
    nist,
    ode,
    pairs,
    predictions,
    race,
    rules,
    step,
    true_error,
)
from bench.runner import measure_here, run_case, table

SUITES = {
    "step": step.SUITE,
    "race": race.SUITE,
    "equations": equations.SUITE,
    "true-error": true_error.SUITE,
    "compiling": compiling.SUITE,
    "first-call": first_call.SUITE,
    "pairs": pairs.SUITE,
    "rules": rules.SUITE,
    "bounded": bounded.SUITE,
    "many-fits": many_fits.SUITE,
    "ode": ode.SUITE,
    "nist": nist.SUITE,
    "predictions": predictions.SUITE,
    "cross-validation": cross_validation.SUITE,
    "accuracy": accuracy.SUITE,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description="See docs/benchmarks.md.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--cases", default="", help="only cases that match this regular expression")
    parser.add_argument("--solvers", default="", help="likewise for solvers")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--timeout", type=float, default=120, help="seconds for each process, past its limit"
    )
    parser.add_argument("--limit", type=float, help="seconds after which a run is a miss")
    parser.add_argument(
        "--output", type=Path, default="bench-results", help="for figures and plots"
    )
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()

    suite = SUITES[options.suite]
    if options.child:
        case, solver, seed, limit = options.child
        measure_here(suite, case, solver, int(seed), float(limit))
        return

    print(f"JAX {jax.__version__}")
    options.output.mkdir(exist_ok=True)
    results = {}
    for case in filter(re.compile(options.cases).search, suite.cases):
        solvers = list(filter(re.compile(options.solvers).search, suite.solvers(case)))
        seeds = options.seeds if suite.is_seeded else 1
        limit = options.limit or suite.limit(case)
        results[case] = run_case(options.suite, case, solvers, seeds, limit, options.timeout)
        if suite.compare is not None:
            suite.compare(results[case])
        print(f"\n### {case}\n\n{table(suite, results[case])}", flush=True)
        (options.output / f"{options.suite}.json").write_text(json.dumps(results))
    if suite.plot is not None:
        suite.plot(results, options.output / f"{options.suite}.png")


main()
