"""Each way of installing must bring the hook and the recipes."""

import shutil
import site
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.toys import run_python

ROOT = Path(__file__).parents[1]
CHECK = """
import argparse, pathlib, sys
from rl_zoo3.exp_manager import ExperimentManager
import _sb3_dqnplus_hook, sb3_dqnplus
manager = ExperimentManager(argparse.Namespace(), "dqnplus", "FrozenLakeCrop-v0", "logs")
assert manager.read_hyperparameters()[0]["policy"] == "FrozenLakePolicy"
assert pathlib.Path(sb3_dqnplus.__file__).with_name("py.typed").exists()
print(_sb3_dqnplus_hook.__file__, manager.config, sep="\\n")
"""


@pytest.mark.parametrize("editable", [False, True], ids=["wheel built from an sdist", "editable"])
def test_an_install_brings_the_hook_and_the_recipes(editable, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "logs", "build", "dist", "*.egg-info"))
    venv.create(home)
    folders = sysconfig.get_paths(vars={"base": home, "platbase": home})
    python = shutil.which("python", path=folders["scripts"])
    # Borrow the dependencies. A folder named in a .pth file does not have its own .pth files run.
    Path(folders["purelib"], "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    if not editable:
        run_python("-m", "build", "--no-isolation", cwd=source)
    target = ["-e", source] if editable else list(source.glob("dist/*.whl"))
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    run_python("-m", "pip", "install", *options, *target, cwd=tmp_path, python=python)

    for location in run_python("-c", CHECK, cwd=tmp_path, python=python).splitlines()[-2:]:
        assert Path(location).is_relative_to(source if editable else home)
    # Inside the checkout, its own copy of the package comes first.
    assert run_python("-c", CHECK, cwd=source, python=python).splitlines()[-1] == str(
        source / "hyperparams/dqnplus.yml"
    )
