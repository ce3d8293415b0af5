import copy
import os
import shutil
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import portalocker
import pytest
import torch as th
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_dqnplus import DQNPlus, ReplayBufferPlus
from sb3_dqnplus.envs.atari import AtariFrames
from sb3_dqnplus.envs.native_atari import NativeAtariVecEnv
from sb3_dqnplus.formats import migrations
from tests.toys import (
    Counter,
    Crash,
    Rota,
    assert_same_weights,
    crash_at,
    everything,
    flat,
    killed,
    small_model,
    stop_at,
)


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
def test_a_run_that_was_killed_crashed_and_stopped_ends_with_the_weights_of_an_unbroken_one(name, tmp_path):
    make_env, kwargs = RUNS[name]
    kwargs = kwargs | {"n_threads": 1, "buffer_size": 150, "learning_rate": lambda remaining: 1e-3 * remaining}
    unbroken = small_model(make_env(), exploration_fraction=0.8, **kwargs).learn(300)
    model = small_model(make_env(), exploration_fraction=0.8, checkpoint_dir=tmp_path, checkpoint_interval=50, **kwargs)
    killed(model, 300, step=130)
    np.random.seed(1), th.manual_seed(1)
    with pytest.raises(Crash):
        DQNPlus.resume(tmp_path, make_env(), crash_at(147), device="cpu")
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

    small_model(games(), "SmallCnnPolicy", train_freq=4, checkpoint_dir=tmp_path / "native").learn(40, stop_at(20))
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


class Failing(Counter):
    """Its 70th step fails, in a way that `fail` chooses."""

    def __init__(self, fail=None):
        super().__init__()
        self.fail = fail

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.fail() if self.fail and self.count == 70 else reward, *rest


def refuse():
    raise Crash


@pytest.mark.parametrize("vec_env_cls", [None, SubprocVecEnv])
def test_an_env_that_raises_leaves_a_checkpoint_of_the_step_before(vec_env_cls, tmp_path):
    options = {"vec_env_cls": vec_env_cls, "vec_env_kwargs": FORK} if vec_env_cls else {}
    with pytest.raises(EOFError if vec_env_cls else Crash):
        small_model(make_vec_env(lambda: Failing(refuse), **options), checkpoint_dir=tmp_path).learn(100)
    assert DQNPlus.load(tmp_path / "checkpoint").num_timesteps == 69
    with pytest.warns(UserWarning, match="An env had failed"):
        model = DQNPlus.resume(tmp_path, Failing())
    assert flat(everything(model.replay_buffer).observations) == [*range(69), *range(31)]
    assert model._n_updates == small_model(Counter()).learn(100)._n_updates


@pytest.mark.filterwarnings("ignore:An env had failed")
@pytest.mark.parametrize(("wrapper", "step"), [(lambda envs: envs, 70), (VecNormalize, 60)])
def test_a_nan_does_not_reach_the_checkpoint(wrapper, step, tmp_path):
    envs = wrapper(make_vec_env(lambda: Failing(lambda: np.nan)))
    with pytest.raises(ValueError, match="reward from env 0"):
        small_model(envs, checkpoint_dir=tmp_path, checkpoint_interval=20).learn(100)
    assert DQNPlus.load(tmp_path / "checkpoint").num_timesteps == step
    model = DQNPlus.resume(tmp_path, wrapper(make_vec_env(Counter)))
    assert np.isfinite(model.q_values([0.0])).all()


def test_without_an_interval_checkpoints_follow_the_clock(tmp_path, monkeypatch):
    model, saved = small_model(Counter(), checkpoint_dir=tmp_path), set()
    monkeypatch.setattr(time, "monotonic", lambda: 10.0 * model.num_timesteps)
    model.learn(140, lambda *_: saved.add(model._run._last_step) or True)
    assert saved == {0, 60, 120}


def test_checkpoints_go_on_after_the_folder_and_a_monitors_log_are_deleted(tmp_path):
    def delete(local, _):
        if local["self"].num_timesteps == 30:
            shutil.rmtree(run)
        return True

    env = Monitor(Counter(5), str((run := tmp_path / "run") / "log"))
    small_model(env, checkpoint_dir=run, checkpoint_interval=20).learn(60, delete)
    assert DQNPlus.resume(run, Counter(5)).num_timesteps == 60
    assert (run / "episodes.csv").read_text().startswith("steps,")


def test_checkpoints_go_on_where_there_are_no_locks(tmp_path, monkeypatch):
    def no_lock(*_):
        raise portalocker.LockException(OSError("Function not implemented"))

    monkeypatch.setattr(portalocker.portalocker, "lock", no_lock)
    small_model(Counter(), checkpoint_dir=tmp_path).learn(40, stop_at(20))
    assert DQNPlus.resume(tmp_path, Counter()).num_timesteps == 40


def test_a_checkpoint_that_may_not_replace_the_last_is_kept_beside_it(tmp_path, monkeypatch):
    def refuse_to_replace(*_):
        raise PermissionError

    model = small_model(Counter(), checkpoint_dir=tmp_path, checkpoint_interval=8).learn(8)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse_to_replace)
        model.learn(72, stop_at(40), reset_num_timesteps=False)
    assert len(list(tmp_path.glob("checkpoint*.zip"))) == 2
    steps = []
    DQNPlus.resume(tmp_path, Counter(), lambda local, _: steps.append(local["self"].num_timesteps) or True)
    assert (steps[0], [path.name for path in tmp_path.glob("checkpoint*.zip")]) == (41, ["checkpoint.zip"])


@pytest.mark.parametrize("kind", [th.optim.RMSprop, th.optim.AdamW, th.optim.Adam])
def test_an_optimizer_put_in_by_hand_and_a_local_buffer_class_resume(kind, tmp_path):
    class Doubling(ReplayBufferPlus):
        def add(self, obs, next_obs, action, reward, done, infos):
            super().add(obs, next_obs, action, 2 * reward, done, infos)

    def make(**kwargs):
        model = small_model(Counter(), replay_buffer_class=Doubling, **kwargs)
        first, *rest = model.q_net.parameters()
        model.policy.optimizer = kind([{"params": rest}, {"params": [first], "weight_decay": 0.5}], eps=1e-3)
        return model

    make(checkpoint_dir=tmp_path).learn(80, stop_at(40)).save_replay_buffer(tmp_path / "buffer")
    assert_same_weights(DQNPlus.resume(tmp_path, Counter(), device="cpu"), make().learn(80))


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
