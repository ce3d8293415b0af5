import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_dqnplus.envs.atari import AtariFrames, BreakStalls
from tests.toys import IMAGE, MIXED, Game, Noise, Rota


def played(period, n_steps=60):
    """What reaches a game whose screens come round every `period` steps, from an agent that always asks for 5."""
    game = Game(spaces.Discrete(1000, start=5), lambda _: 0, length=1000)
    env = BreakStalls(gym.wrappers.TransformObservation(game, lambda count: count % period, None), 10, n_remembered=20)
    for seed in range(2):
        env.reset(seed=seed)
        for _ in range(n_steps):
            env.step(5)
    return np.reshape(game.played, (2, n_steps))


@pytest.mark.parametrize("period", [1, 16])
def test_a_still_or_blinking_screen_gets_random_actions_after_the_patience(period):
    actions = played(period)
    assert (actions != 5).argmax(axis=1).tolist() == [period + 10] * 2
    assert len(np.unique(actions[0])) > 30


def test_a_game_that_moves_on_is_left_to_the_agent():
    assert (played(period=21) == 5).all()


@pytest.mark.parametrize(("reward_patience", "random_steps"), [(8, [8, 9, 10, 11, 20, 21]), (None, [])])
def test_an_agent_that_earns_nothing_plays_at_random_until_a_reward(reward_patience, random_steps):
    game = Game(spaces.Discrete(10**6), lambda _: -(len(game.played) % 22 == 12), length=1000)
    env = BreakStalls(game, reward_patience=reward_patience)
    for seed in range(2):
        env.reset(seed=seed)
        for _ in range(22):
            env.step(0)
    assert [np.flatnonzero(actions).tolist() for actions in np.reshape(game.played, (2, 22))] == [random_steps] * 2


@pytest.mark.parametrize(("wrap", "is_served"), [(BreakStalls, True), (gym.Wrapper, False)])
def test_an_agent_that_waits_for_ever_has_to_play(wrap, is_served):
    env = wrap(AtariFrames(gym.make("ale_py:ALE/Tennis-v5")))
    env.reset(seed=0)
    assert (sum(abs(env.step(0)[1]) for _ in range(700)) > 1) == is_served


@pytest.mark.parametrize(
    ("env", "patience", "message"),
    [(Noise(MIXED), 1, "Box observations"), (Rota(), 1, "has masks"), (Noise(IMAGE), 0, "`patience` must")],
)
def test_what_it_cannot_serve_is_refused(env, patience, message):
    with pytest.raises(ValueError, match=message):
        BreakStalls(env, patience)


def test_it_can_be_made_again_from_its_spec():
    assert isinstance(gym.make(BreakStalls(gym.make("CartPole-v1"), 5).spec), BreakStalls)
