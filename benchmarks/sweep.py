"""A whole sweep from cached features: its CPU seconds, its scores, and the accuracy of its ETA.

    python benchmarks/sweep.py CHECKOUT ... --work DIR -- --dataset D [FLAGS OF trident sweep]

Each checkout runs the same command in turn, and the speed-ups are relative to the first. Run
`trident prepare` beforehand. The ETA's ratios to the true time left cover the period from a fifth
to nine tenths of the sweep, and mean little if the machine's load changes meanwhile.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_POLL_SECONDS = 1.0


def poll_cpu_seconds(driver: psutil.Process, seconds_by_pid: dict[int, float]) -> None:
    """Update `seconds_by_pid`. `getrusage` omits the Ray workers that nothing waits for."""
    with suppress(psutil.Error):
        for process in [driver, *driver.children(recursive=True)]:
            seconds_by_pid[process.pid] = sum(process.cpu_times()[:2])


def measure_sweep(checkout: Path, directory: Path, flags: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "trident", "sweep", *flags, "--out", str(directory), "--json"]
    summary_path, start = directory.with_suffix(".json"), time.monotonic()
    cpu_seconds: dict[int, float] = {}
    result: dict[str, Any] = {}
    etas = []
    with summary_path.open("w") as stdout, directory.with_suffix(".log").open("w") as stderr:
        driver = psutil.Popen(command, cwd=checkout, stdout=stdout, stderr=stderr)
        while driver.poll() is None:
            poll_cpu_seconds(driver, cpu_seconds)
            with suppress(FileNotFoundError):
                record = json.loads((directory / "sweep.json").read_text())
                etas.append((time.monotonic() - start, record["seconds_left"]))
                for name in ("provisional", "winner"):
                    if record.get(name):
                        result.setdefault(f"cpu_seconds_to_{name}", sum(cpu_seconds.values()))
            time.sleep(_POLL_SECONDS)
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, command)
    seconds, winner = time.monotonic() - start, json.loads(summary_path.read_text())["winner"]
    ratios = [eta / (seconds - at) for at, eta in etas if eta and 0.2 < at / seconds < 0.9]
    runs = (json.loads(path.read_text()) for path in directory.glob("runs/*.json"))
    return result | {
        "cpu_seconds": sum(cpu_seconds.values()),
        "wall_seconds": seconds,
        "epochs": sum(len(run["history"]) for run in runs if run["stage"] != "screen"),
        "winner": winner["name"],
        "val_auc": winner["val"]["auc"],
        "eta_ratios": [min(ratios, default=None), max(ratios, default=None)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkouts", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True, help="a new directory for the sweeps")
    separator = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:separator]), sys.argv[separator + 1 :]
    args.work.mkdir(parents=True)
    first: dict[str, Any] = {}
    for index, checkout in enumerate(args.checkouts):
        result = measure_sweep(checkout, args.work.absolute() / f"sweep-{index}", flags)
        first = first or result
        speedups = {
            f"speedup_by_{name}": first[name] / result[name]
            for name in ("cpu_seconds", "cpu_seconds_to_winner", "wall_seconds")
            if name in first and name in result
        }
        print(json.dumps({"checkout": str(checkout)} | result | speedups), flush=True)


if __name__ == "__main__":
    main()
