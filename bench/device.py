"""`python -m bench.device`: checks every method and times a few tasks on JAX's default device."""

import subprocess
import sys

# Each method's step is compared with one that was saved on a CPU, and then with a dense solve.
_CHECKS = "goes_on_as_recorded or test_settings or kept_rows"
_COMMANDS = [
    ["pytest", "-q", "tests/contract/test_protocol.py", "tests/curvature", "-k", _CHECKS],
    ["bench", "race", "--cases", "arm|pendulum", "--solvers", "^ox|Optax L-BFGS", "--limit", "10"],
    ["bench", "true-error", "--cases", "16 outputs", "--solvers", "^ox|SOAP", "--limit", "10"],
]


def main() -> None:
    # In a process of its own, as JAX takes most of a GPU's memory for the first that asks.
    subprocess.run([sys.executable, "-c", "import jax; print(jax.devices())"], check=True)
    for command in _COMMANDS:
        once = ["--seeds", "1"] if command[0] == "bench" else []
        subprocess.run([sys.executable, "-m", *command, *once], check=True)


if __name__ == "__main__":
    main()
