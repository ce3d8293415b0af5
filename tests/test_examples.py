import re
from pathlib import Path

import pytest
from sb3_contrib.common.envs import InvalidActionEnvDiscrete

from sb3_dqnplus.cli import main
from tests.toys import run_python

ROOT = Path(__file__).parents[1]
GUIDE = ROOT / "docs" / "your-own-env.md"


@pytest.mark.parametrize(
    ("script", "options", "result"),
    [
        ("quick_start.py", ["--steps", 400], r"Mean score: \d"),
        ("frozen_lake.py", ["--steps", 2400], r"Probability of success: 0\.\d+ \(the limit is 0\.744\)"),
        ("tic_tac_toe.py", ["--steps", 400], r"Of 1000 games: \d+ won"),
        ("connect_four.py", ["--steps", 400], r"Of 200 games: \d+ won"),
        ("from_logs.py", ["--steps", 200], r"Then online: \d+"),
        ("ms_pacman.py", ["--steps", 200, "--games", 1], r"Mean score: \d"),
    ],
)
@pytest.mark.slow
def test_examples_run(script, options, result, tmp_path):
    assert re.search(result, run_python(ROOT / "examples" / script, *options, cwd=tmp_path))
    assert list(tmp_path.glob("*.zip"))


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_the_manuals_code_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for code in [] if page == GUIDE else re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(re.sub(r"learn\([\d_]+", "learn(120", code), names)
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / link if link else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("env", ['gym.make("CartPole-v1")', "InvalidActionEnvDiscrete(6, 10, 3)"])
def test_the_guide_leads_from_an_env_to_onnx(env, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = GUIDE.read_text(encoding="utf-8").replace('gym.make("CartPole-v1")', env)
    train, evaluate, deploy = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    names = {"__name__": "__main__", "InvalidActionEnvDiscrete": InvalidActionEnvDiscrete}
    for n_steps in ("120", "200"):
        exec(train.replace("50_000", n_steps).replace("2_500", "60"), names)
    exec(evaluate, names)
    for command in re.findall(r"^dqnplus (.*)", text, re.MULTILINE):
        main(command.split())
    exec(deploy, names)
    printed = capsys.readouterr()
    assert "from step 120" in printed.err
    assert "<video" in Path("run/report.html").read_text("utf-8")
    assert int(printed.out.split()[-1]) in range(names["env"].action_space.n)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
