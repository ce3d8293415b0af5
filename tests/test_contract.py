"""What must hold for every kind of action, observation, memory and head, with the switches set every way."""

from itertools import product

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_dqnplus import DQNPlus, PlainObservations, make_report
from sb3_dqnplus.export import export
from tests.toys import HEADS, IMAGE, NESTED, VECTOR, Panel, assert_same_weights, small_model, stop_at

PARTS = spaces.MultiDiscrete([[2, 3], [3, 2]], start=[[0, -5], [7, 1]])
ACTIONS = {
    "one": (spaces.Discrete(4, start=1), False),
    "joint": (PARTS, False),
    "branches": (PARTS, True),
    "bits": (spaces.MultiBinary(3), True),
}
OBSERVATIONS = {"Mlp": VECTOR, "MultiInput": NESTED, "Cnn": IMAGE}
SWITCHES = {
    "double_q": [True, False],
    "dueling": [True, False],
    "n_steps": [None, 1, 3],
    "prioritized": [False, True, "rank"],
    "munchausen": [False, True],
    "noisy": [False, True],
    "exploration": ["ez_greedy", "epsilon_greedy", "boltzmann"],
    "use_masking": [True, False],
}
GRID = list(product(["", "Lstm"], ACTIONS, HEADS))


class Case:
    """The rest of a case is drawn with its place in the grid as the seed."""

    def __init__(self, memory, action, head, observation=None, **settings):
        rng = np.random.default_rng(GRID.index((memory, action, head)))
        observation = observation or rng.choice(list(OBSERVATIONS), p=[0.6, 0.3, 0.1])
        self.spaces, self.n_envs = (OBSERVATIONS[observation], ACTIONS[action][0]), int(rng.choice([1, 2]))
        self.settings = {name: values[rng.integers(len(values))] for name, values in SWITCHES.items()} | settings
        self.settings |= {"policy": f"{observation}{memory}Policy", "head": head, "branching": ACTIONS[action][1]}
        self.settings |= {"n_threads": 1, "hidden_size": 8, "n_atoms": None if head == "scalar" else 5}
        self.settings |= {"sequence_length": 4, "burn_in": 2} if memory else {}

    def env(self):
        return Panel(*self.spaces, has_masks=self.settings["use_masking"])

    def envs(self):
        return make_vec_env(
            self.env, self.n_envs, wrapper_class=PlainObservations if self.spaces[0] is NESTED else None
        )

    def model(self, **kwargs):
        return small_model(self.envs(), **self.settings | kwargs)

    def played(self, model):
        """The observations, masks, Q-values and actions of three greedy steps. The env checks each action."""
        env, state, steps = self.env(), None, []
        observation, _ = env.reset(seed=1)
        for _ in range(3):
            masks, q_values = env.action_masks and env.action_masks(), model.q_values(observation, state)
            action, state = model.predict(observation, state, deterministic=True, action_masks=masks)
            steps.append((observation, masks, q_values, action))
            observation = env.step(action)[0]
        return steps


@pytest.mark.parametrize(("memory", "action", "head"), GRID)
def test_a_run_keeps_to_its_masks_resumes_exactly_and_is_saved_whole(memory, action, head, tmp_path):
    case = Case(memory, action, head)
    case.model(checkpoint_dir=tmp_path).learn(48, stop_at(30))
    resumed, unbroken = DQNPlus.resume(tmp_path, case.envs()), case.model().learn(48)
    assert unbroken._n_updates
    assert_same_weights(resumed, unbroken)
    plain = DQNPlus.load(tmp_path / "checkpoint", accelerate=False)
    for (*_, q_values, action), (*_, plain_q_values, plain_action) in zip(
        *map(case.played, (unbroken, plain)), strict=True
    ):
        np.testing.assert_allclose(q_values, plain_q_values, rtol=1e-4, atol=1e-4)
        np.testing.assert_array_equal(action, plain_action)


def leaves(observation, name=""):
    if not isinstance(observation, dict | tuple):
        return {name[1:] or "observations": np.asarray(observation)[None]}
    parts = observation.items() if isinstance(observation, dict) else enumerate(observation)
    return {each: value for key, part in parts for each, value in leaves(part, f"{name}/{key}").items()}


def assert_exported_alike(case, model, path):
    export(model, path)
    session = onnxruntime.InferenceSession(path)
    state = {"state": np.zeros((1, model.actor.core.state_size), np.float32)} if model.sequence_length else {}
    for observation, masks, q_values, action in case.played(model):
        inputs = leaves(observation) | state | ({} if masks is None else {"action_masks": masks[None]})
        exported_q_values, exported_action, *next_state = session.run(None, inputs)
        state = dict(zip(state, next_state, strict=True))
        np.testing.assert_allclose(exported_q_values[0], q_values, rtol=1e-3, atol=1e-4)
        np.testing.assert_array_equal(exported_action[0], action)


QUICK = [("Lstm", "branches", "scalar", "MultiInput"), ("", "joint", "categorical", "Mlp")]


@pytest.mark.parametrize("cell", [*QUICK, *(pytest.param(cell, marks=pytest.mark.slow) for cell in GRID)], ids=str)
def test_a_run_is_evaluated_reported_and_exported(cell, tmp_path):
    case = Case(*cell, **{"use_masking": True} if cell in QUICK else {})
    model = case.model(checkpoint_dir=tmp_path / "run")
    model.learn(40, EvalCallback(case.envs(), eval_freq=20, n_eval_episodes=2, verbose=0))
    assert_exported_alike(case, model, tmp_path / "agent.onnx")
    make_report(tmp_path / "run")
    assert "<video" in (tmp_path / "run" / "report.html").read_text("utf-8")
