"""An env is restored whole or reset, and only in what the run has changed."""

import collections
import dataclasses
import threading

import gymnasium as gym
import numpy as np
import pandas as pd
import pygame
import pytest
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.env_state.keeper import EnvKeeper
from tests.toys import Counter, assert_same_weights, everything, flat, run_python, small_model, stop_at

pytestmark = pytest.mark.filterwarnings("error:.*open episodes")


def assert_resumes_exactly(make_env, folder, first_env=None):
    small_model(first_env or make_env(), checkpoint_dir=folder).learn(80, stop_at(4))
    DQNPlus.resume(folder, make_env(), stop_at(52), device="cpu")
    resumed = DQNPlus.resume(folder, make_env(), device="cpu")
    assert_same_weights(resumed, small_model(make_env()).learn(80))
    return resumed


OWN_ENV = """
import enum, sys
import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv
from sb3_dqnplus import DQNPlus

Side = enum.Enum("Side", ["LEFT", "RIGHT"], start=0)

class Clock:
    time = 0
    def tick(self):
        self.time += 1

class Own(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)
    def __init__(self):
        self.goal, self.clock, self.late = Side.RIGHT, Clock(), []
        self.tick, self.scale = self.clock.tick, lambda reward: 2.0 * reward
    def reset(self, seed=None, options=None):
        return self.clock.time % 5, {}
    def step(self, action):
        self.tick()
        return self.clock.time % 5, self.scale(Side(action) == self.goal), False, self.clock.time % 7 == 0, {}

def envs(in_workers):
    return make_vec_env(Own, vec_env_cls=SubprocVecEnv if in_workers else None)

if __name__ == "__main__":
    for in_workers in (False, True):
        if sys.argv[1] == "resume":
            model = DQNPlus.resume(str(in_workers), envs(in_workers))
        else:
            first = DQNPlus("MlpPolicy", envs(in_workers), seed=0, checkpoint_dir=str(in_workers))
            first.learn(200, lambda *_: first.num_timesteps < 123)
            model = DQNPlus("MlpPolicy", envs(False), seed=0).learn(200)
        print(model.q_values(range(5)).tolist())
"""


def test_an_env_with_classes_and_methods_from_the_script_resumes_in_a_new_process(tmp_path):
    (tmp_path / "own.py").write_text(OWN_ENV)
    assert run_python("own.py", "start", cwd=tmp_path) == run_python("own.py", "resume", cwd=tmp_path)


class Closed(Counter):
    def __init__(self):
        super().__init__(9)
        self.seen = seen = []
        n_calls = 0

        def note(value):
            nonlocal n_calls
            n_calls += 1
            seen.append(value)
            return n_calls

        self.note = note

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.note(action) / 50 + len(self.seen) % 3, *rest


class Tangled(Counter):
    """It writes through a view of its state, and turns from one env that it holds to another."""

    def __init__(self):
        super().__init__(length=9)
        self.state = np.zeros((2, 3), order="F")
        self.corner = self.state[1:, ::-2]
        self.easy, self.hard = Counter(reward=1.0), Counter(reward=-3.0)
        self.active = self.easy

    def step(self, action):
        self.corner += 0.1
        self.active = self.hard if self.count % 4 else self.easy if self.active is self.hard else self.active
        observation, _, *rest = super().step(action)
        return observation, self.state[1, 2] + self.active.reward, *rest


class Game(Counter):
    """Its state is in pygame's objects."""

    def __init__(self):
        super().__init__(9)
        self.player, self.canvas = pygame.Rect(0, 0, 2, 2), pygame.Surface((8, 8))
        self.bodies, self.clock = [self.player, pygame.Vector2(1, 1)], None

    def step(self, action):
        self.clock = self.clock or pygame.time.Clock()
        self.player.x += 1 + action
        self.canvas.set_at((self.player.x % 8, 0), (self.player.x, 0, 0))
        observation, _, *rest = super().step(action)
        return observation, (self.bodies[0].x + self.canvas.get_at((3, 0))[0]) / 50, *rest


class Queue(Counter):
    """The order of its dict matters, and it has an attribute only at times."""

    def __init__(self):
        super().__init__(9)
        self.jobs, self.is_new = {"a": 1, "b": 2, "c": 4}, True

    def step(self, action):
        name = next(iter(self.jobs))
        self.jobs[name] = self.jobs.pop(name)
        observation, _, *rest = super().step(action)
        return observation, self.jobs[name] + vars(self).pop("is_new", 0), *rest


class Stock(Counter):
    """It holds on to a member of a long list, and has names that a Monitor has too."""

    def __init__(self):
        super().__init__(9)
        self.items, self.t_start, self.metadata = [{"count": 0} for _ in range(100)], 0, {}

    def reset(self, **kwargs):
        self.t_start += 1
        self.chosen, self.metadata = self.items[self.t_start], {"bonus": self.t_start}
        return super().reset(**kwargs)

    def step(self, action):
        self.chosen["count"] += self.count == 6
        observation, _, *rest = super().step(action)
        return observation, sum(item["count"] for item in self.items) + self.metadata["bonus"], *rest


class Asked(Counter):
    def __init__(self):
        super().__init__(9)
        self.connection = threading.Lock()

    def get_state(self):
        return self.count

    def set_state(self, state):
        self.count = state


class Wired(Counter):
    def __init__(self):
        super().__init__(9)
        self.connection = threading.Lock()


class Asking(gym.Wrapper):
    """It speaks for an env that could not be captured."""

    def get_state(self):
        return self.env.count

    def set_state(self, state):
        self.env.count = state


@pytest.mark.parametrize("make_env", [Tangled, Closed, Game, Queue, Stock, Asked, lambda: Asking(Wired())])
def test_all_of_an_envs_state_comes_back_joined_as_it_was(make_env, tmp_path):
    assert_resumes_exactly(make_env, tmp_path)


def test_an_env_that_was_played_before_the_run_resumes_in_a_fresh_one(tmp_path):
    check_env(used := gym.make("CartPole-v1"))
    assert_resumes_exactly(lambda: gym.make("CartPole-v1"), tmp_path, used)


def test_what_a_reset_sets_is_never_taken_for_a_users_edit(tmp_path):
    sides = iter([1, 1, 0, 0, 1])

    class Hidden(Counter):
        side = 0

        def reset(self, **kwargs):
            self.side = next(sides)
            return super().reset(**kwargs)

    (played := Hidden()).reset()
    small_model(played, checkpoint_dir=tmp_path).learn(8, stop_at(4))
    (fresh := Hidden()).side = 0
    DQNPlus.resume(tmp_path, fresh)
    assert (fresh.side, fresh.count) == (1, 8)


def test_a_subclass_that_pygame_would_cut_down_is_reset(tmp_path):
    class Player(pygame.Rect):
        health = 3

    def make_env():
        (env := Counter()).player = Player(0, 0, 1, 1)
        return env

    small_model(make_env(), checkpoint_dir=tmp_path).learn(8, stop_at(4))
    with pytest.warns(UserWarning, match="it holds a .*Player"):
        DQNPlus.resume(tmp_path, make_env())


class Market(Counter):
    def __init__(self, prices, rng, fee=1.0):
        super().__init__()
        self.prices, self.rng, self.config = prices, rng, {"fee": fee, "n_trades": 0}

    def step(self, action):
        self.config["n_trades"] += 1
        self.row = self.prices.iloc[self.count]
        observation, _, *rest = super().step(action)
        return observation, self.row.iloc[0] + self.rng.random() - self.config["fee"], *rest


def markets(price=0.5, **kwargs):
    prices, rng = pd.DataFrame(np.full((50_000, 10), price)), np.random.default_rng(0)
    return DummyVecEnv([lambda: Market(prices, rng, **kwargs)] * 4)


def test_what_was_shared_stays_shared_and_what_was_left_alone_is_not_saved(tmp_path):
    envs = assert_resumes_exactly(markets, tmp_path).env
    assert [len(set(map(id, envs.get_attr(name)))) for name in ("prices", "rng")] == [1, 1]
    assert (tmp_path / "checkpoint.zip").stat().st_size < 0.1 * envs.get_attr("prices")[0].to_numpy().nbytes


def test_what_the_script_shares_with_its_env_is_restored_in_place(tmp_path):
    @dataclasses.dataclass(slots=True)
    class Curriculum:
        level: int = 0

    def make_env():
        (env := Counter()).shared = collections.Counter(), Curriculum(), np.zeros(2)
        return env

    def advance(*_):
        visits["start"], curriculum.level, weights[1] = 3, 4, 5
        return False

    visits, curriculum, weights = (env := make_env()).shared
    small_model(env, checkpoint_dir=tmp_path).learn(8, advance)
    visits, curriculum, weights = (env := make_env()).shared
    DQNPlus.resume(tmp_path, env)
    assert (visits["start"], curriculum.level, weights[1]) == (3, 4, 5)


def test_a_constant_that_was_fixed_stays_fixed_and_can_be_fixed_again(tmp_path, capsys):
    small_model(markets(), checkpoint_dir=tmp_path).learn(80, stop_at(20))
    DQNPlus.resume(tmp_path, markets(fee=2.0), stop_at(40))
    assert "keeps its new `config.fee`" in capsys.readouterr().err
    model = DQNPlus.resume(tmp_path, markets(fee=3.0))
    assert model.env.get_attr("config") == [{"fee": 3.0, "n_trades": 20}] * 4
    assert flat(everything(model.replay_buffer).observations)[::4] == list(range(20))


def test_data_that_was_fixed_stays_fixed_and_starts_new_episodes(tmp_path):
    small_model(markets(), checkpoint_dir=tmp_path).learn(80, stop_at(40))
    with pytest.warns(UserWarning, match="Market has other data in `prices`"):
        model = DQNPlus.resume(tmp_path, markets(price=7.0))
    assert (model.env.get_attr("row")[0].iloc[0], model.env.get_attr("config")[0]["n_trades"]) == (7, 20)
    assert flat(everything(model.replay_buffer).observations)[::4] == [*range(10), *range(10)]


def test_a_change_is_not_forgotten_by_resuming_in_the_env_that_already_has_it(tmp_path):
    def level_up(local, _):
        env.reward = 5.0
        return local["self"].num_timesteps != 4

    small_model(env := Counter(), checkpoint_dir=tmp_path).learn(12, level_up)
    DQNPlus.resume(tmp_path, env, stop_at(8))
    assert DQNPlus.resume(tmp_path, Counter()).env.get_attr("reward") == [5]


def test_gymnasiums_wrappers_are_captured(tmp_path):
    def make_env():
        env = gym.wrappers.NormalizeObservation(gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5))
        return gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 2))

    small_model(make_env(), checkpoint_dir=tmp_path).learn(80, stop_at(30))
    assert_same_weights(DQNPlus.resume(tmp_path, make_env(), device="cpu"), small_model(make_env()).learn(80))


def test_an_evaluation_env_can_step_though_it_was_restored_with_no_reset():
    first, second = (EnvKeeper(make_vec_env("CartPole-v1", seed=0)) for _ in range(2))
    first.envs.reset(), first.envs.step([0])
    assert second.restore(first.capture(), may_reset=False).reason is None
    assert first.envs.step([1])[0].tolist() == second.envs.step([1])[0].tolist()
