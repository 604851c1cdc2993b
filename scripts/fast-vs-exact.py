#!/usr/bin/env python3
"""Draws small training jobs at random, simulates each in the fast and in the exact mode, and prints
a table of their exposed communication. Exits with 1 if any differs by more than 5%.

The arguments are the first and the last job's number: 1 and 10 by default.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SIMULATOR = Path(__file__).resolve().parent.parent / "target/release/rocecc-sim"
TOLERANCE = 0.05
# Each is tp, pp, ep and shard.
PARALLELISM = [(4, 2, 1, "optimizer"), (1, 1, 1, "full"), (1, 1, 8, "optimizer"), (2, 4, 1, "none"), (1, 2, 16, "none")]
FABRICS = {
    "rails": 'topology = "rail", hosts = 8, gpus = 4, tors = 8',
    "racks": 'topology = "clos", hosts = 8, gpus = 4, tors = 4, spines = 8',
    "three tiers, 2:1": 'topology = "clos", hosts = 8, gpus = 4, tors = 4, spines = 4, pods = 2',
}


def draw(number: int) -> tuple[str, str]:
    """The job's name and scenario. Any 15 in a row have every parallelism on every fabric."""
    pick = random.Random(number).choice
    tp, pp, ep, shard = PARALLELISM[number % len(PARALLELISM)]
    name, fabric = list(FABRICS.items())[number % len(FABRICS)]
    firmware = pick(["dcqcn", "dcqcn", "connectx"])
    experts = f"experts = {2 * ep}, ep = {ep}, ffn = 512, zipf = {pick([0, 0.5])}, " if ep > 1 else ""
    scenario = f"""
        fabric = {{ {fabric}, link_rate = "{pick([100, 200, 400])}G", buffer = "32MiB" }}
        host = {{ program = "unmodified", firmware = "{firmware}", poll_interval = "3us" }}
        control = {{ signals = "hardware" }}
        job = [{{ name = "job", kind = "llm", {experts}tp = {tp}, pp = {pp}, shard = "{shard}", \
            layers = {8 * tp}, hidden = {1024 if tp == 1 else 2048}, sequence = 2048, \
            microbatches = {2 if shard == "full" else 8}, tflops = {pick([200, 400])} }}]"""
    return f"{number}: tp {tp}, pp {pp}, ep {ep}, shard {shard}; {name}; {firmware}", scenario


def simulate(scenario: str, mode: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        file, result = Path(folder, "job.toml"), Path(folder, "result.json")
        file.write_text(scenario)
        flags = ["--cc", "none,swift", "--threads", "1", "--set", f"control.mode={mode}", "--json", str(result)]
        subprocess.run([SIMULATOR, "run", file, *flags], stdout=subprocess.DEVNULL, check=True)
        return list(json.loads(result.read_text())["runs"])


def main() -> int:
    first, last = map(int, sys.argv[1:] or ["1", "10"])
    print("| job | cc | exposed, exact, ms | fast | without tensor | step | traffic sampled |")
    print("|---|---|--:|--:|--:|--:|--:|")
    worst = 0.0
    for name, scenario in map(draw, range(first, last + 1)):
        for runs in zip(simulate(scenario, "exact"), simulate(scenario, "fast")):
            jobs = [run["jobs"][0] for run in runs]
            exposed = [job["counters"]["exposed_us"] for job in jobs]
            others = [time - job["counters"]["exposed_tensor_us"] for time, job in zip(exposed, jobs)]
            errors = [fast / exact - 1 for exact, fast in (exposed, others, [job["mean_us"] for job in jobs])]
            worst = max(worst, abs(errors[0]))
            sampled = runs[1]["sampled_bytes"] / runs[1]["fabric_bytes"]
            cells = [name, f"`{runs[0]['cc']}`", f"{exposed[0] / 1e3:.2f}", *(f"{it:+.1%}" for it in errors)]
            print("|", " | ".join(cells), f"| {sampled:.0%} |", flush=True)
    print(f"\nThe largest difference is {worst:.1%}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
