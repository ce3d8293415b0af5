import copy
import os
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.envs.atari import AtariFrames
from sb3_dqnplus.envs.native_atari import NativeAtariVecEnv
from sb3_dqnplus.formats import migrations
from tests.toys import Counter, Rota, assert_same_weights, everything, flat, run_python, small_model, stop_at


class Crash(Exception):
    pass


def crash_at(step):
    def callback(local, _):
        if local["self"].num_timesteps >= step:
            raise Crash
        return True

    return callback


def crashed(model, planned, step):
    with pytest.raises(Crash):
        model.learn(planned, crash_at(step))
    return model


def sticky_breakout():
    return VecFrameStack(make_vec_env("ale_py:ALE/Breakout-v5", 2, wrapper_class=AtariFrames), 4)


RAINBOW = {"head": "categorical", "noisy": True}
RUNS = {
    "cartpole": (lambda: gym.make("CartPole-v1"), {}),
    "rank": (lambda: make_vec_env("Acrobot-v1", 3), {"prioritized": "rank", "gradient_steps": -1}),
    "greedy, by episode": (lambda: gym.make("CartPole-v1"), {"prioritized": "greedy", "train_freq": (2, "episode")}),
    "normalized": (lambda: VecNormalize(VecFrameStack(make_vec_env("MountainCar-v0", 2), 2)), RAINBOW),
    "masks and global generators": (lambda: InvalidActionEnvDiscrete(6, 9, 3), {"head": "implicit"}),
    "subprocesses": (lambda: make_vec_env(Rota, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs=FORK), {}),
    "lake": (lambda: make_vec_env("FrozenLakeCrop-v0", 2), {"policy": "SmallCnnPolicy", "random_shift": True}),
    "ms. pac-man": (lambda: gym.make("MsPacmanMean-v0"), {"policy": "MsPacmanPolicy", "train_freq": 12}),
    "sticky atari": (sticky_breakout, {"policy": "SmallCnnPolicy", "train_freq": 6}),
    "sb3's atari": (lambda: make_atari_env("ale_py:BreakoutNoFrameskip-v4"), {"policy": "SmallCnnPolicy"}),
    "her": (
        lambda: BitFlippingEnv(4, max_steps=4),
        {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer},
    ),
}
FORK = {"start_method": "fork"} if hasattr(os, "fork") else {}


@pytest.mark.filterwarnings("error:.*open episodes")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_crashed_and_was_stopped_ends_with_the_weights_of_an_unbroken_one(name, tmp_path):
    make_env, kwargs = RUNS[name]
    kwargs = kwargs | {"n_threads": 1, "buffer_size": 150, "learning_rate": lambda remaining: 1e-3 * remaining}
    unbroken = small_model(make_env(), exploration_fraction=0.8, **kwargs).learn(300)
    model = small_model(make_env(), exploration_fraction=0.8, checkpoint_dir=tmp_path, checkpoint_interval=50, **kwargs)
    crashed(model, 300, step=130)
    np.random.seed(1), th.manual_seed(1)
    assert DQNPlus.resume(tmp_path, make_env(), stop_at(186), device="cpu").num_timesteps == 186
    resumed = DQNPlus.resume(tmp_path / "checkpoint.zip", make_env(), device="cpu")
    assert_same_weights(resumed, unbroken)
    for counter in ("num_timesteps", "_n_updates", "_episode_num", "exploration_rate", "beta"):
        assert getattr(resumed, counter) == getattr(unbroken, counter)


@pytest.mark.parametrize("step", [1, 16, 20, 29, 30, 31, 32])
def test_a_run_can_stop_at_any_step_of_a_rollout_even_past_its_plan(step, tmp_path):
    small_model(Counter(7), checkpoint_dir=tmp_path).learn(30, stop_at(step))
    assert_same_weights(DQNPlus.resume(tmp_path, Counter(7), device="cpu"), small_model(Counter(7)).learn(30))


def test_resuming_keeps_the_schedules_and_a_finished_run_stays_as_it_is(tmp_path):
    schedule = {"exploration_fraction": 0.5, "exploration_final_eps": 0, "learning_starts": 100}
    small_model(Counter(), checkpoint_dir=tmp_path, **schedule).learn(1000, stop_at(200))
    seen = []
    model = DQNPlus.resume(
        tmp_path, Counter(), lambda local, _: seen.append((local["self"].exploration_rate, local["self"].beta)) or True
    )
    assert seen[0] == pytest.approx((0.6, 0.52))
    assert (len(seen), model._n_updates) == (800, 225)
    assert_same_weights(DQNPlus.resume(tmp_path, Counter(), progress_bar=True), model)
    assert_same_weights(DQNPlus.load(tmp_path / "checkpoint"), model)


class Wired(Counter):
    def __init__(self):
        super().__init__()
        self.connection = threading.Lock()


def test_an_env_that_cannot_be_captured_is_truncated_once_and_all_else_is_kept(tmp_path):
    def make_env():
        return VecNormalize(make_vec_env(Wired, 2))

    small_model(make_env(), checkpoint_dir=tmp_path, gamma=0.5).learn(80, stop_at(40))
    with pytest.warns(UserWarning, match="Wired cannot be captured, as it holds a _thread.lock") as warnings:
        model = DQNPlus.resume(tmp_path, make_env())
    assert len(warnings) == 1
    batch = everything(model.replay_buffer)
    assert flat(batch.observations)[::2] == [*range(20), *range(20)]
    assert (batch.rewards[38].item(), batch.discounts[38].item(), batch.dones[38].item()) == (1, 0.5, 0)
    assert model.get_vec_normalize_env().obs_rms.count == pytest.approx(84, abs=0.01)


def test_native_games_and_envs_that_were_wrapped_otherwise_are_truncated_too(tmp_path):
    def games():
        return VecMonitor(NativeAtariVecEnv("breakout", 2))

    small_model(games(), "SmallCnnPolicy", checkpoint_dir=tmp_path / "native").learn(40, stop_at(20))
    with pytest.warns(UserWarning, match="NativeAtariVecEnv cannot be captured"):
        assert DQNPlus.resume(tmp_path / "native", games()).num_timesteps == 40
    small_model(Counter(), checkpoint_dir=tmp_path).learn(40, stop_at(20))
    with pytest.warns(UserWarning, match="now Monitor > Wrapper > Counter, but were Monitor > Counter"):
        DQNPlus.resume(tmp_path, gym.Wrapper(Counter()))


@pytest.mark.parametrize(
    ("make_env", "message"),
    [(lambda: make_vec_env(Counter, 2), "must hold 1 envs"), (lambda: VecNormalize(make_vec_env(Counter)), "have no")],
)
def test_an_env_that_would_change_the_run_is_refused(make_env, message, tmp_path):
    small_model(Counter(), checkpoint_dir=tmp_path).learn(40, stop_at(20))
    with pytest.raises(ValueError, match=message):
        DQNPlus.resume(tmp_path, make_env())


def test_an_appended_log_holds_each_episode_once(tmp_path):
    model = small_model(Monitor(Counter(5), str(tmp_path)), checkpoint_dir=tmp_path, checkpoint_interval=32)
    crashed(model, 100, step=60).env.close()
    DQNPlus.resume(tmp_path, Monitor(Counter(5), str(tmp_path), override_existing=False))
    assert load_results(tmp_path)["index"].tolist() == list(range(20))


def test_a_folder_belongs_to_one_run(tmp_path):
    def intrude(*_):
        (tmp_path / "checkpoint.lock").read_bytes()  # As a backup would, which frees some kinds of lock.
        with pytest.raises(ValueError, match="Another run is using"):
            small_model(Counter(), checkpoint_dir=tmp_path)
        with pytest.raises(ValueError, match="Another run is using"):
            DQNPlus.resume(tmp_path, Counter())
        return True

    model, rival = (small_model(Counter(), checkpoint_dir=tmp_path) for _ in range(2))
    model.learn(4, intrude).save(tmp_path / "early")
    model.learn(20, reset_num_timesteps=False)
    for start in (lambda: rival.learn(4), lambda: DQNPlus.load(tmp_path / "early", checkpoint_dir=tmp_path)):
        with pytest.raises(ValueError, match=r"holds the checkpoint of another run.*DQNPlus\.resume"):
            start()
    DQNPlus.load(tmp_path / "early", Counter()).learn(4)
    assert DQNPlus.load(tmp_path / "checkpoint").num_timesteps == 24


@pytest.mark.parametrize("share", [0.01, 0.3, 0.6, 0.9, 0.999])
def test_a_write_that_runs_out_of_room_costs_neither_the_run_nor_its_last_checkpoint(share, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def take_the_room(local, _):
        if local["self"].num_timesteps == 30:
            room = int(share * (tmp_path / "checkpoint.zip").stat().st_size)
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        return True

    try:
        with pytest.warns(RuntimeWarning, match="Could not write the checkpoint .* File too large"):
            model = small_model(Counter(), checkpoint_dir=tmp_path, checkpoint_interval=20).learn(60, take_the_room)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "checkpoint.partial").exists()
    assert DQNPlus.load(tmp_path / "checkpoint").num_timesteps == 20
    assert_same_weights(DQNPlus.resume(tmp_path, Counter(), device="cpu"), model)


def test_a_nan_does_not_reach_the_checkpoint(tmp_path):
    env = Counter()

    def poison(local, _):
        env.reward = np.nan if local["self"].num_timesteps >= 30 else 1.0
        return True

    with pytest.raises(ValueError, match="reward from env 0"):
        small_model(env, checkpoint_dir=tmp_path, checkpoint_interval=4).learn(60, poison)
    assert_same_weights(DQNPlus.resume(tmp_path, Counter(), device="cpu"), small_model(Counter()).learn(60))


def test_a_missing_or_newer_checkpoint_is_named(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"no checkpoint\.zip in"):
        DQNPlus.resume(tmp_path, Counter())
    monkeypatch.setattr(migrations, "CHECKPOINT_VERSION", 99)
    small_model(Counter(), checkpoint_dir=tmp_path).learn(4)
    monkeypatch.undo()
    with pytest.raises(ValueError, match=r"checkpoint\.zip: it has format 99"):
        DQNPlus.resume(tmp_path, Counter())


def test_frozen_weights_and_replaced_schedules_are_kept(tmp_path):
    def make(**kwargs):
        model = small_model(Counter(), **kwargs)
        model.q_net.q_net[0].requires_grad_(False)
        model.exploration_schedule = lambda _: 0.5
        return model

    make(checkpoint_dir=tmp_path).learn(80, stop_at(40))
    assert_same_weights(DQNPlus.resume(tmp_path, Counter(), device="cpu"), make().learn(80))


def test_a_copy_of_a_model_cannot_write_over_its_checkpoint(tmp_path):
    model = small_model(Counter(), checkpoint_dir=tmp_path).learn(4)
    with pytest.raises(ValueError, match="checkpoint of another run"):
        copy.deepcopy(model).learn(4)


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


def test_a_closure_over_an_envs_state_is_not_split_from_it(tmp_path):
    def make_env():
        env = Counter()
        env.seen = seen = []
        env.note = lambda value: seen.append(value)
        return env

    small_model(make_env(), checkpoint_dir=tmp_path).learn(8, stop_at(4))
    with pytest.warns(UserWarning, match="its `note` is a closure over its state"):
        DQNPlus.resume(tmp_path, make_env())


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


@pytest.mark.filterwarnings("error:.*open episodes")
def test_views_and_aliases_within_an_env_stay_joined(tmp_path):
    small_model(Tangled(), checkpoint_dir=tmp_path).learn(80, stop_at(30))
    DQNPlus.resume(tmp_path, Tangled(), stop_at(50), device="cpu")
    assert_same_weights(DQNPlus.resume(tmp_path, Tangled(), device="cpu"), small_model(Tangled()).learn(80))


def test_a_closure_that_holds_other_numbers_is_noticed(tmp_path):
    def make_env(goal):
        env = Counter()
        env.distance = lambda place: abs(place - goal)
        return env

    small_model(make_env(1), checkpoint_dir=tmp_path).learn(8, stop_at(4))
    with pytest.warns(UserWarning, match="numbers in its closures differ"):
        DQNPlus.resume(tmp_path, make_env(2))


@pytest.mark.filterwarnings("error:.*open episodes")
def test_gymnasiums_wrappers_are_captured(tmp_path):
    def make_env():
        env = gym.wrappers.NormalizeObservation(gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5))
        return gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 2))

    small_model(make_env(), checkpoint_dir=tmp_path).learn(80, stop_at(30))
    assert_same_weights(DQNPlus.resume(tmp_path, make_env(), device="cpu"), small_model(make_env()).learn(80))
