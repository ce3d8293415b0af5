"""With actors in other processes, the model must get what its own envs would have given it."""

import copy
import os
import pickle
import signal
import sys
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from benchmarks.actor_kills import actor_processes
from benchmarks.simulators import Ledger, n_false_transitions
from sb3_dqnplus import ActorError, DQNPlus, Exploration, read_run
from sb3_dqnplus.distributed import pool
from tests.toys import NESTED, Counter, Game, Noise, Panel, Rota, everything, flat, small_model, stop_at


def with_actors(env, *args, n_actors=2, **kwargs):
    return small_model(env, *args, n_actors=n_actors, **{"buffer_size": 5000} | kwargs)


def noting(name, values):
    return lambda local, _: values.append(local[name]) or True


@pytest.mark.parametrize("n_envs", [1, 3])
def test_returns_follow_each_actors_own_envs_at_the_pace_of_one_process(n_envs):
    make, sources = partial(make_vec_env, Ledger, n_envs), []
    model = with_actors(make, n_steps=3).learn(900, noting("actor_index", sources))
    assert set(sources) == {0, 1}
    assert model.replay_buffer.n_stored == 900 == len(sources) * n_envs
    assert n_false_transitions(model.replay_buffer) == 0
    batch = everything(model.replay_buffer)
    assert (batch.next_observations - batch.observations)[:, 0].mean() > 2.5
    assert model._n_updates == with_actors(make, n_actors=0).learn(900)._n_updates
    assert not actor_processes()


def test_actors_act_by_what_has_been_learned():
    make, actions = partial(Game, gym.spaces.Discrete(5), lambda action: action == 3), []
    with_actors(make, exploration_final_eps=0, seed=1).learn(1200, noting("actions", actions))
    assert len(np.unique(actions[:100])) == 5
    assert np.all(np.equal(actions[-200:], 3))


def test_actors_differ_in_their_envs_and_in_their_exploring():
    steps = {0: [], 1: []}

    def note(local, _):
        steps[local["actor_index"]].append((local["new_obs"].item(), local["actions"].item()))
        return min(map(len, steps.values())) < 30

    with_actors(partial(Noise, gym.spaces.Box(0, 1, (1,))), learning_starts=10**6).learn(10**5, note)
    assert (np.array(steps[0][:30]) != np.array(steps[1][:30])).any(axis=0).all()


def test_actors_wait_for_a_slow_learner_and_the_log_says_so():
    leads = []

    class Slow(BaseCallback):
        def _on_step(self):
            if self.n_calls % 100 == 0:
                time.sleep(0.2)
                leads.append(self.training_env.get_attr("count")[0] - self.n_calls)
            return True

    logged = with_actors(partial(Counter, 10**6), n_actors=1).learn(500, Slow()).logger.name_to_value
    assert 0 < max(leads) <= 0.05 * 500
    assert logged["actors/actors_waiting"] > 0.5 > logged["actors/learner_waiting"]
    assert 0 < logged["actors/staleness"] <= 0.05 * 500 / 4 + 1


def test_masks_are_obeyed_and_stored_with_their_own_steps():
    batch = with_actors(Rota).learn(200).replay_buffer.transitions(np.arange(200), n_steps=1)
    for observations, masks in ((batch.observations, batch.masks), (batch.next_observations, batch.next_masks)):
        assert masks.tolist() == [Rota.masks_at(count).tolist() for count in flat(observations)]


def test_many_part_actions_and_nested_observations():
    make = partial(Panel, NESTED, gym.spaces.MultiDiscrete([3, 4], start=[1, -2]))
    model = with_actors(make, "MultiInputPolicy", branching=True).learn(200)
    batch = model.replay_buffer.transitions(np.arange(200), n_steps=1)
    assert flat(batch.rewards) == (batch.actions.sum(dim=1) + 1).tolist()


def test_stored_states_are_those_of_the_actor_that_took_the_step():
    frozen = {"learning_starts": 10**6, "sequence_length": 4, "burn_in": 0, "batch_size": 64}
    model = with_actors(partial(Ledger, 14), "MlpLstmPolicy", **frozen).learn(320)
    states = model.replay_buffer.state_dict()["sequences"]["states"]
    batch = model.replay_buffer.transitions(np.arange(320), n_steps=1)
    observations = batch.observations.numpy()
    assert len(states) > 40
    for slot, stored in states.items():
        state = None
        for earlier in np.flatnonzero(observations[:slot, 2] == observations[slot, 2]):
            state = model.actor.core.after(
                model.predict(observations[earlier], state)[1], batch.actions[earlier].numpy()
            )
        np.testing.assert_allclose(stored, model.actor.core.packed(state, None, 1)[0], atol=1e-5)


class SeesScaled(Exploration):
    def choose(self, decision, rng):
        return np.int64(np.abs(decision.observations[:, 0]) < 2)


def test_one_vec_normalize_counts_all_actors_steps_and_scales_what_they_see():
    def make():
        return VecNormalize(VecFrameStack(make_vec_env(partial(Counter, 20, 7.0)), 1), gamma=0.5)

    model = with_actors(make, exploration=SeesScaled).learn(800)
    normalizer, batch = model.get_vec_normalize_env(), model.replay_buffer.transitions(np.arange(800), n_steps=1)
    assert normalizer.obs_rms.count == pytest.approx(801)
    assert normalizer.ret_rms.mean == pytest.approx(np.mean(14 * (1 - 0.5 ** np.arange(1, 21))), rel=0.01)
    assert set(flat(batch.rewards)) == {7}
    assert set(flat(batch.observations)) == set(range(20))
    assert set(flat(batch.actions[-300:])) == {1}


@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, SubprocVecEnv])
def test_monitors_evaluations_and_the_runs_log_get_every_episode(vec_env_cls, tmp_path):
    def make():
        return make_vec_env(partial(Counter, 10), 2, monitor_dir=tmp_path, vec_env_cls=vec_env_cls)

    evaluation, dones = EvalCallback(make_vec_env(partial(Counter, 10)), eval_freq=100, verbose=0), []
    model = with_actors(make, checkpoint_dir=tmp_path).learn(600, [evaluation, Noting(dones)], progress_bar=True)
    assert 50 < np.sum(dones) == len(load_results(tmp_path)) == len(model.ep_info_buffer)
    assert sum(model.env.env_method("get_episode_rewards"), []) == [10] * np.sum(dones)  # noqa: RUF017
    assert evaluation.evaluations_timesteps == [200, 400, 600]
    assert len(read_run(tmp_path).episodes) == np.sum(dones)
    model.env.close()


class Noting(BaseCallback):
    def __init__(self, dones):
        super().__init__()
        self.dones = dones

    def _on_step(self):
        self.dones.append(self.locals["dones"])
        return True


def test_envs_with_no_monitor_get_one_so_that_actors_scores_are_not_mixed(tmp_path):
    with_actors(lambda: DummyVecEnv([partial(Counter, 30)]), checkpoint_dir=tmp_path).learn(300)
    assert set(pd.read_csv(tmp_path / "episodes.csv").score) == {30}


def test_what_a_callback_sets_reaches_every_actor_and_outlasts_a_restart():
    class Curriculum(BaseCallback):
        def _on_training_start(self):
            self.training_env.env_method("set_wrapper_attr", "reward", 5.0)
            with pytest.raises(AttributeError, match="missing"):
                self.training_env.get_attr("missing")

        def _on_step(self):
            if self.n_calls == 100:
                for process in actor_processes():
                    process.kill()
                assert self.training_env.get_attr("reward") == [5]
            return True

    model = with_actors(Counter, n_steps=1).learn(400, Curriculum())
    assert set(flat(everything(model.replay_buffer).rewards)) == {5}


class Raises(Counter):
    def raise_pay(self):
        self.reward += 1

    def refuse(self):
        raise Refusal("no licence", 7)


class Refusal(Exception):
    def __init__(self, message, code):
        super().__init__(message)


@pytest.mark.filterwarnings("ignore:The envs were those of actors")
def test_calls_of_the_envs_reach_late_actors_later_calls_and_resumed_runs(tmp_path):
    class Curriculum(BaseCallback):
        def _on_training_start(self):
            for _ in range(2):
                self.training_env.env_method("raise_pay")
            with pytest.raises(RuntimeError, match="Refusal: no licence"):
                self.training_env.env_method("refuse")
            with pytest.raises(ValueError, match="Call `set_env` between two calls"):
                self.model.set_env(Raises)

        def _on_step(self):
            return True

    model = with_actors(Raises, n_actors=3, n_steps=1, checkpoint_dir=tmp_path)
    model.get_env().env_method("raise_pay")
    model.learn(200, Curriculum()).learn(200, stop_at(100))
    assert flat(everything(DQNPlus.resume(tmp_path, Raises).replay_buffer).rewards) == [4] * 400


def test_a_setter_that_is_called_at_every_step_does_not_fill_the_memory():
    envs = with_actors(Counter).get_env()
    for reward in range(5000):
        envs.env_method("set_wrapper_attr", "reward", reward)
        envs.env_method("set_wrapper_attr", "length", 5) if not reward else None
    calls = [pickle.loads(call)[1][1:] for call in envs._log.calls()]
    assert (calls[0], calls[-1], len(calls) < 2000) == (("length", 5), ("reward", 4999), True)


def test_a_copy_that_is_taken_in_mid_run_learns_with_actors_of_its_own():
    copies = []

    def snapshot(local, _):
        if local["self"].num_timesteps == 20:
            copies.extend([copy.deepcopy(local["self"]), pickle.loads(pickle.dumps(local["self"]))])
        return True

    assert with_actors(lambda: Ledger(), n_actors=1).learn(40, snapshot).num_timesteps == 40
    assert [n_false_transitions(each.learn(40).replay_buffer) for each in copies] == [0, 0]


@pytest.mark.usefixtures("_with_ctrl_c")
@pytest.mark.parametrize("asks", [False, True])
def test_a_signal_does_not_wait_for_a_hung_actor(asks, tmp_path, monkeypatch):
    def strike(local, _):
        if local["self"].num_timesteps == 20:
            actor_processes()[0].suspend()
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            assert not asks or local["self"].get_env().get_attr("count")
        return True

    monkeypatch.setattr("sb3_dqnplus.runs.interrupts.SECONDS_OF_PATIENCE", 0.1)
    monkeypatch.setattr(pool, "SECONDS_TO_CLOSE", 0.1)
    with pytest.raises(KeyboardInterrupt):
        with_actors(Counter, n_actors=1, checkpoint_dir=tmp_path).learn(200, strike)
    assert 20 <= DQNPlus.load(tmp_path / "checkpoint.zip").num_timesteps < 40
    assert not actor_processes()


def test_a_subclass_can_change_what_is_stored():
    class Shaped(DQNPlus):
        def _store_transition(self, buffer, action, new_obs, reward, dones, infos):
            super()._store_transition(buffer, action, new_obs, reward + self._last_obs[:, 0], dones, infos)

    batch = everything(with_actors(partial(Counter, 9), algorithm=Shaped, n_steps=1).learn(200).replay_buffer)
    assert flat(batch.rewards) == flat(batch.observations + 1)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_an_actor_that_dies_or_hangs_is_restarted_and_no_return_spans_the_break(how, capsys):
    def strike(local, _):
        if local["self"].num_timesteps in (100, 300):
            actor_processes()[0].send_signal(how)
        return True

    model = with_actors(Ledger, n_actors=1, n_steps=5, actor_timeout=1.5).learn(500, strike)
    assert model.logger.name_to_value["actors/restarts"] == capsys.readouterr().err.count("Restarting actor 0") == 2
    assert (model.replay_buffer.n_stored, n_false_transitions(model.replay_buffer)) == (500, 0)
    assert not actor_processes()


class Brittle(Counter):
    """It always looks the same, so only the break itself tells one life from the next."""

    def step(self, action):
        if super().step(action)[0] > 10:
            raise KeyError("the solver diverged")
        return np.zeros(1, np.float32), 1.0, False, False, {}


def test_an_actor_that_keeps_failing_stops_the_run_with_its_traceback_and_a_checkpoint(tmp_path):
    model = with_actors(Brittle, n_actors=1, n_steps=30, gamma=1, checkpoint_dir=tmp_path)
    with pytest.raises(ActorError, match=r"(?s)Actor 0 has failed 5 times.*in step\n.*the solver diverged"):
        model.learn(100)
    assert DQNPlus.load(tmp_path / "checkpoint.zip").num_timesteps == 10 * pool.MOST_FAILURES
    assert flat(everything(model.replay_buffer).rewards) == [*range(10, 0, -1)] * pool.MOST_FAILURES
    assert not actor_processes()


@pytest.mark.filterwarnings("ignore:The envs were those of actors")
@pytest.mark.parametrize(("first", "then"), [(2, 1), (2, 0), (0, 2), (1, None)])
def test_a_run_resumes_with_another_number_of_actors(first, then, tmp_path):
    with_actors(Ledger, n_actors=first, checkpoint_dir=tmp_path).learn(300, stop_at(150))
    counts = []
    model = DQNPlus.resume(tmp_path, Ledger, lambda *_: counts.append(len(actor_processes())) or True, n_actors=then)
    assert max(counts) == (first if then is None else then)
    assert (model.replay_buffer.n_stored, n_false_transitions(model.replay_buffer)) == (300, 0)


@pytest.mark.filterwarnings("ignore:The envs were those of actors")
def test_a_script_resumes_with_another_number_of_actors(tmp_path):
    with_actors(Ledger, checkpoint_dir=tmp_path).learn(300, stop_at(150))
    model = with_actors(Ledger, n_actors=1, checkpoint_dir=tmp_path, auto_resume=True).learn(300)
    assert (model.n_actors, model.replay_buffer.n_stored, n_false_transitions(model.replay_buffer)) == (1, 300, 0)


def test_a_loaded_model_keeps_its_actors_only_if_it_can_build_envs_for_them(tmp_path):
    with_actors(Counter).save(tmp_path / "model")
    assert DQNPlus.load(tmp_path / "model", Counter).n_actors == 2
    assert DQNPlus.load(tmp_path / "model", Counter()).learn(20).n_actors == 0


def test_each_actor_closes_its_envs(tmp_path):
    class Licensed(Counter):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    sources = set()
    with_actors(Licensed).learn(10**5, lambda local, _: sources.add(local["actor_index"]) or len(sources) < 2)
    assert len([*tmp_path.iterdir()]) == 2


class Explorer(DQNPlus):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        (Counter(), {}, "must be an id, or a function"),
        (lambda: None, {}, "must return an env"),
        (lambda lock=threading.Lock(): Counter(), {}, "cannot be sent to the actors"),  # noqa: B008
        (Counter, {"replay_buffer_class": ReplayBuffer}, "cannot keep the steps of several actors apart"),
        (Counter, {"algorithm": Explorer}, "Explorer's own `predict`"),
        (Counter, {"n_actors": -1}, "`n_actors` must be a whole number"),
    ],
)
def test_what_actors_cannot_do_is_refused(env, kwargs, message):
    with pytest.raises(ValueError, match=message):
        with_actors(env, **kwargs).learn(10)


def test_ray_is_never_started(monkeypatch):
    class Ray:
        is_initialized = staticmethod(lambda: False)

    monkeypatch.setitem(sys.modules, "ray", Ray)
    with pytest.raises(ValueError, match=r"never starts one\. Call `ray\.init"):
        with_actors(Counter, actor_backend="ray").learn(10)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match="its `ray` extra"):
        with_actors(Counter, actor_backend="ray").learn(10)
