import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_dqnplus import DQNPlus, ReplayBufferPlus, Steps, make_report, read_run
from sb3_dqnplus.learning.guidance import conservative_losses, gap_penalties, margin_losses
from sb3_dqnplus.spaces.branches import Branches
from tests.test_contract import GRID, Case
from tests.toys import (
    VECTOR,
    Counter,
    Crash,
    Game,
    Noise,
    assert_same_weights,
    crash_at,
    everything,
    flat,
    logged_episode,
    small_model,
    stop_at,
)

FAST = {"hidden_size": 16, "batch_size": 32, "learning_rate": 0.01, "lr_cooldown": 1, "seed": 0}


def bandit(payoffs=(0, 1, 2)):
    return Game(spaces.Discrete(len(payoffs)), payoffs.__getitem__)


def pulls(env, actions):
    return [logged_episode(env, act=lambda action=action: action) for action in actions]


def test_the_two_losses_by_hand():
    q_values, masks = th.tensor([[1.0, 9, 1.2, 3, 0]]), th.tensor([[1, 0, 1, 1, 1]]) > 0
    arguments = q_values, th.tensor([[0, 3]]), masks, Branches([3, 2])
    assert flat(margin_losses(*arguments)) == pytest.approx([(0.2 + 0.5 + 0) / 2])
    expected = [0.2 * 0.05 * np.log1p(np.exp(gap / 0.05)) for gap in (0.2, -3)]
    assert flat(conservative_losses(*arguments)) == pytest.approx([np.mean(expected)])


def test_offline_an_action_that_trails_the_best_is_pushed_further_behind():
    assert flat(gap_penalties(th.tensor([0, 0.1, 5]), 2.0)) == pytest.approx([0, 0.09, 0.18])
    model = small_model(bandit(), auto_scale=False, learning_rate=0).add_episodes(pulls(bandit(), range(3)))
    batch, q_values = model.replay_buffer.logged.transitions([0, 1, 2]), model.q_values([0.0])
    plain, held = (
        model.learner.fast_update().loss(batch._replace(conservatism=each)).targets for each in (None, th.ones(3, 1))
    )
    assert flat(plain - held) == pytest.approx(0.9 * np.minimum(q_values.max() - q_values, 0.1), abs=1e-6)


def test_the_agents_own_episodes_are_imitated_while_they_are_about_the_best():
    model = small_model(Counter(), buffer_size=8).add_episodes([logged_episode(Counter(2, 50))], demonstrations=True)
    buffer = model.replay_buffer

    def add(stream, place, reward, done=False):
        buffer.add_steps(Steps(np.float32([[place]]), [0], [reward], np.float32([[place + 1]]), [done]), [stream])
        return flat(everything(pickle.loads(pickle.dumps(buffer))).imitation)

    add("poor", 0, 0), add("good", 0, 90), add("poor", 1, 0, done=True)
    assert add("good", 1, 6, done=True) == [0, 1, 0, 1]
    add("broken", 0, 90), add("better", 0, 100)
    assert add("broken", 7, 9, done=True) == [0, 1, 0, 1, 0, 0, 0]
    add("better", 1, 1)
    assert add("better", 2, 1, done=True) == [1, 0, 0, 0, 0, 1, 0, 1]
    assert add("lucky", 0, 150, done=True) == [0] * 8
    buffer.reset()
    add("poor", 0, 0, done=True)
    assert add("good", 0, 99, done=True) == [0, 1]


@pytest.mark.parametrize("reward", [0.1, -0.01, -1])
def test_neither_rounding_nor_the_tail_of_an_episode_counts_as_a_better_score(reward):
    model = small_model(Counter(20, reward)).learn(16)
    model.add_episodes([logged_episode(Counter(20, reward))], demonstrations=True).learn(44, reset_num_timesteps=False)
    assert not everything(model.replay_buffer).imitation.any()
    model.env.envs[0].unwrapped.reward -= 1
    imitation = everything(model.learn(20).replay_buffer).imitation
    assert flat(imitation) == [0] * 20 + [1] * 40 + [0] * 20


def test_offline_it_picks_the_best_logged_action_and_distrusts_the_others():
    env = bandit((-5, -9, -1, 0))
    model = DQNPlus.from_spaces("MlpPolicy", VECTOR, env.action_space, **FAST)
    q_values = model.add_episodes(pulls(env, [0, 0, 0, 1, 2])).learn_offline(300).q_values([0.0])
    assert (q_values[2] > q_values[0] > q_values[1], q_values[3] < q_values[2]) == (True, True)
    assert "train/margin_loss" not in model.learn_offline(1, log_interval=None).logger.name_to_value
    with pytest.raises(ValueError, match="has no `env` to learn in"):
        model.learn(10)


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_demonstrations_are_followed_and_then_surpassed(is_pretrained):
    env = bandit((0, 1, 1.2))
    model = DQNPlus("MlpPolicy", env, replay_ratio=0.5, **FAST).add_episodes(pulls(env, [1] * 150), demonstrations=True)
    if is_pretrained:
        model.learn_offline(100)
    env.played.clear()
    model.learn(1500)
    assert np.mean(np.array(env.played[20:120]) == 1) > 0.8
    assert model.q_values([0.0]) == pytest.approx([0, 1, 1.2], abs=0.05)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_logs_end_the_warm_up_stay_in_every_batch_and_are_never_overwritten(policy):
    batches, sequences = [], {"sequence_length": 2, "burn_in": 1} if "Lstm" in policy else {}
    settings = {"buffer_size": 20, "n_steps": 1, "batch_size": 16, "replay_ratio": 1, "prioritized": True} | sequences
    model = small_model(
        make_vec_env(lambda: Counter(9), 2), policy, extra_loss=lambda *a: batches.append(a[1]) or 0, **settings
    )
    model.add_episodes([logged_episode(Counter(20, reward=-1))]).learn(100)
    assert len(batches) == 100
    for batch in batches:
        assert flat(batch.rewards < 0) == (batch.indices < 0).tolist()
        assert 4 <= (batch.indices < 0).sum() <= 12
        assert th.equal(batch.next_observations, batch.observations + 1)
        if sequences:
            assert th.equal(batch.histories[batch.rows], batch.observations)
            assert th.equal(batch.histories[batch.next_rows], batch.next_observations)
    assert len(set(model.replay_buffer.logged.sampler.state_dict()["priorities"])) > 2


@pytest.mark.parametrize("cell", GRID[::5], ids=str)
def test_any_kind_of_model_resumes_exactly_offline_and_then_online(cell, tmp_path):
    case = Case(*cell)
    episodes = [logged_episode(case.env(), seed) for seed in range(3)]

    def script(stop_offline=None, stop_online=None, **kwargs):
        model = case.model(**kwargs).add_episodes(episodes[:1], demonstrations=True).add_episodes(episodes[1:])
        model.learn_offline(8, stop_offline)
        return model if stop_offline else model.learn(32, stop_online)

    kept = {"checkpoint_dir": tmp_path, "auto_resume": True}
    script(stop_at(4), **kept)
    script(None, stop_at(20), **kept)
    assert_same_weights(script(**kept), script())


def test_a_model_with_no_env_has_callbacks_logs_checkpoints_and_a_report(tmp_path):
    def new_model(**kwargs):
        model = DQNPlus.from_spaces("MlpPolicy", VECTOR, spaces.Discrete(2), **FAST, **kwargs)
        return model.add_episodes([logged_episode(Counter(7))])

    def evaluation():
        return EvalCallback(Monitor(Counter(7)), eval_freq=100, n_eval_episodes=1, verbose=0)

    with pytest.raises(Crash):
        new_model(checkpoint_dir=tmp_path).learn_offline(250, [ConvertCallback(crash_at(130)), evaluation()])
    resumed = DQNPlus.resume(tmp_path, callback=evaluation(), progress_bar=True)
    assert_same_weights(resumed, new_model().learn_offline(250))
    run = read_run(tmp_path)
    assert (list(run.evaluations.steps), list(run.training.steps), len(run.episodes)) == ([100, 200], [200], 0)
    assert "the run has no env" in make_report(tmp_path).path.read_text("utf-8")


def test_logs_are_saved_with_the_buffer_and_outlast_loading_one_without_any(tmp_path):
    small_model(Counter()).learn(8).save_replay_buffer(tmp_path / "online")
    model = small_model(Counter()).add_episodes([logged_episode(Counter(7))], demonstrations=True)
    model.load_replay_buffer(tmp_path / "online")
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "both")
    loaded = DQNPlus.load(tmp_path / "model")
    with pytest.raises(ValueError, match="call `add_episodes` first"):
        loaded.learn_offline(1)
    loaded.load_replay_buffer(tmp_path / "both")
    assert (loaded.replay_buffer.n_stored, loaded.replay_buffer.logged.n_stored) == (8, 7)
    assert loaded.learn_offline(2)._n_updates == 2
    other = small_model(Counter())
    other.load_replay_buffer(tmp_path / "both")
    assert "train/margin_loss" in other.learn_offline(1, log_interval=None).logger.name_to_value


def test_a_buffer_subclass_samples_the_logs_too():
    class Watching(ReplayBufferPlus):
        def sample(self, batch_size, env=None):
            seen.append(batch := super().sample(batch_size, env))
            return batch

    seen = []
    small_model(Counter(), replay_buffer_class=Watching).add_episodes(logged_episode(Counter(7))).learn_offline(2)
    assert [(batch.indices < 0).all() for batch in seen] == [True, True]


def test_going_online_needs_no_warm_up_is_seeded_and_warns_if_the_logs_are_gone(tmp_path):
    def pretrained():
        model = DQNPlus.from_spaces("MlpPolicy", VECTOR, spaces.Discrete(3), seed=0)
        model.add_episodes(logged_episode(Noise(VECTOR))).learn_offline(2).set_env(Noise(VECTOR))
        return model

    first, second = pretrained().learn(40), pretrained().learn(40)
    assert first._n_updates > 2  # The logs and these steps together are fewer than `learning_starts`.
    assert_same_weights(first, second)
    pretrained().save(tmp_path / "model")
    with pytest.warns(UserWarning, match="Without the logs"):
        DQNPlus.load(tmp_path / "model", Noise(VECTOR)).learn(4)


def test_a_script_that_resumes_with_more_logs_learns_from_them_all(tmp_path):
    def script(n_episodes, n_updates):
        model = small_model(Counter(), checkpoint_dir=tmp_path, auto_resume=True)
        return model.add_episodes([logged_episode(Counter(7))] * n_episodes).learn_offline(n_updates)

    script(1, 2)
    model = script(3, 4)
    assert (model.replay_buffer.logged.n_stored, model._n_updates) == (21, 4)
    with pytest.raises(ValueError, match="`resume` needs `env`"):
        DQNPlus.resume(tmp_path)
    with pytest.raises(ValueError, match="stopped in a call of `learn_offline`"):
        small_model(Counter(), checkpoint_dir=tmp_path, auto_resume=True).learn(4)
