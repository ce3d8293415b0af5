"""Check that two workers share a study through a database, and that it finishes when one of them is killed."""

import argparse
import subprocess
import sys
import tempfile
import time
import uuid

import optuna

N_TRIALS = 10

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("storage", help="such as postgresql+psycopg2://localhost/studies")
    storage, name = parser.parse_args().storage, f"check-{uuid.uuid4()}"
    # Made first, or the workers would race to create the tables.
    study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
    command = [sys.executable, "-m", "rl_zoo3.train", "--algo", "dqnplus", "--env", "CartPole-v1", "-n", "4000"]
    command += ["-optimize", "--storage", storage, "--study-name", name, "--max-total-trials", str(N_TRIALS)]
    command += ["--no-optim-plots"]

    def states(seed: int) -> list[str]:
        return [trial.state.name for trial in study.trials if trial.user_attrs.get("seed") == seed]

    with tempfile.TemporaryDirectory() as folder:
        survivor, victim = (
            subprocess.Popen([*command, "--seed", str(seed)], cwd=folder, stdout=subprocess.DEVNULL) for seed in (1, 2)
        )
        while victim.poll() is None and states(2)[1:] != ["RUNNING"]:
            time.sleep(0.05)
        victim.kill()
        survivor.wait()
    print(f"Survivor: {states(1)}\nKilled: {states(2)}\nBest score: {study.best_value}")
    raise SystemExit(survivor.returncode or states(2)[-1] != "RUNNING" or len(study.trials) < N_TRIALS)
