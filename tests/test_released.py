"""Programs written for the last release keep working, and give what they gave."""

import json
import pkgutil
import re
from pathlib import Path

import pytest

from tests.fixtures import seeded_runs

PROGRAMS = (Path(__file__).parent / "fixtures" / "programs_0.2.1.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", seeded_runs.RUNS)
def test_a_seeded_run_takes_the_same_actions_and_learns_the_same_values(name):
    then, now = json.loads(seeded_runs.RESULTS.read_text())[name], seeded_runs.result(name)
    assert now["actions"] == then["actions"]
    assert now["q_values"] == pytest.approx(then["q_values"], abs=1e-4)


def test_the_programs_of_its_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PROGRAMS, re.DOTALL):
        exec(re.sub(r"learn\([\d_]+", "learn(120", code), names)
    assert all(Path(name).exists() for name in ("run/checkpoint.zip", "my_run/report.html", "agent.onnx"))


def test_the_names_in_its_manual_and_recipes_can_be_imported():
    names = re.findall(r"^- (\S+)$", PROGRAMS, re.MULTILINE)
    assert names
    assert all(map(pkgutil.resolve_name, names))
