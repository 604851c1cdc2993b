#!/usr/bin/env python3
"""Runs four scenarios under every algorithm in the lab and in the simulator, and prints a table
of the jobs' times. Exits with 1 if any job's total time differs by more than 15%.

Arguments go to both programs: for example `--cc swift,dcqcn`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCENARIOS = ["checkpoint", "incast", "ring", "victim"]
ALGORITHMS = "none,dcqcn,dctcp,timely,hpcc,hpcc-pint,facc,swift"
TOLERANCE = 0.15


def total_times(program: str, scenario: str, flags: list[str]) -> dict[tuple[str, str], float]:
    """Each job's total_us, by job and algorithm."""
    with tempfile.NamedTemporaryFile() as result:
        command = [f"{ROOT}/target/release/{program}", "run", f"{ROOT}/scenarios/{scenario}.toml"]
        status = subprocess.run([*command, *flags, "--json", result.name], stdout=sys.stderr, check=False).returncode
        if status != 0:
            sys.exit(status)
        runs = json.loads(Path(result.name).read_text())["runs"]
    return {(job["name"], run["cc"]): job["total_us"] for run in runs for job in run["jobs"]}


def main() -> int:
    flags = sys.argv[1:] or ["--cc", ALGORITHMS]
    rows, worst = [], 0.0
    for scenario in SCENARIOS:
        simulated = total_times("rocecc-sim", scenario, [*flags, "--set", "control.transport=rxe"])
        measured = total_times("rocecc-lab", scenario, flags)
        algorithms = list(dict.fromkeys(cc for _, cc in measured))
        for job in dict.fromkeys(job for job, _ in measured):
            errors = {cc: simulated[job, cc] / measured[job, cc] - 1 for cc in algorithms}
            worst = max(worst, *(abs(error) for error in errors.values()))
            cells = [f"{measured[job, cc]:,.0f} ({errors[cc]:+.1%})" for cc in algorithms]
            rows.append([f"{scenario}: {job}", *cells])
    header = ["scenario: job", *(f"`{cc}`" for cc in algorithms)]
    for row in [header, ["---", *["---:"] * len(algorithms)], *rows]:
        print("|", " | ".join(row), "|")
    print(f"\nThe largest difference is {worst:.1%}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
