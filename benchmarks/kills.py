"""Kill runs at random times, alternating SIGKILL and SIGINT, and check the registry after each."""

import argparse
import random
import signal
import subprocess
import time

import numpy as np
import pandas as pd

from harness import PIPELINE, create_temporary_home, time_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's children would otherwise ignore it.
    with create_temporary_home() as directory:
        from pipeline.tracking.registry import load_version, open_registry

        def prepare_command(slope: int) -> list[str]:
            """Write a table with `slope` and return its training command. Each new slope leads to a promotion."""
            x, noise = np.random.default_rng(0).normal(size=(2, 600))
            pd.DataFrame({"x": x, "y": slope * x + noise / 5}).to_csv(directory / "kills.csv", index=False)
            return [str(PIPELINE), "train", str(directory / "kills.csv"), "--target", "y", "--preset", "fast"]

        def start_training(slope: int) -> subprocess.Popen[str]:
            process = subprocess.Popen(
                prepare_command(slope), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
            )
            process.stderr.readline()  # Before its first line, a run has written nothing.
            return process

        time_command(*prepare_command(1))
        process, start = start_training(2), time.perf_counter()
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
        duration, generator = time.perf_counter() - start, random.Random(0)
        for index in range(runs):
            process, stop_signal = start_training(index + 3), (signal.SIGKILL, signal.SIGINT)[index % 2]
            time.sleep(delay := (index + generator.random()) / runs * duration * 0.9)
            process.send_signal(stop_signal)
            errors = process.communicate()[1]
            registry = open_registry("kills")
            loaded = {alias: load_version(f"kills@{alias}").version for alias in registry.get_aliases()}
            assert "champion" in loaded and not registry.is_pinned()
            suffix = ", with a traceback" if "Traceback" in errors else ""
            print(
                f"{stop_signal.name} at {delay:.1f} s: status {process.returncode}{suffix}, "
                f"champion {loaded['champion']}"
            )

        time_command(*prepare_command(runs + 3))
        checksums = [(version.tags["family"], version.tags["checksum"]) for version in registry.list_versions()]
        experiment = registry.client.get_experiment_by_name("kills").experiment_id
        assert len(checksums) == len(set(checksums)) and registry.get_champion() != loaded["champion"]
        assert not registry.client.search_runs([experiment], "status = 'RUNNING'")
        print(f"{runs} kills: no champion lost, no version twice, no run left open; the next run was promoted.")


if __name__ == "__main__":
    main()
