"""The actor, the replay and the learner each work alone, with no model around them."""

import ast
import copy
import pickle
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

import sb3_dqnplus
from sb3_dqnplus import Actor, ActorConfig, Learner, LearnerConfig, MlpPolicy, Steps
from tests.toys import VECTOR, everything, flat, run_python, small_buffer


def make_policy(space=VECTOR, **kwargs):
    return MlpPolicy(space, spaces.Discrete(2), lambda _: 3e-3, **kwargs)


def step_from(place, reward=0.0, action=0, done=False):
    return Steps(np.float32([[place]]), [action], [reward], np.float32([[place + 1]]), [done])


def corridor():
    """Three cells in a row. Action 1 pays 1 in the last, and nothing else pays."""
    buffer = small_buffer(n_steps=1, per_eps=0.01)
    for place, action in np.ndindex(3, 2):
        buffer.add_steps(step_from(place, float(action and place == 2), action, done=place == 2))
    return buffer


def test_a_learner_learns_with_no_env():
    learner, buffer = Learner(make_policy(), LearnerConfig(tau=0.1)), corridor()
    for _ in range(500):
        batch = buffer.sample(16)
        buffer.update_priorities(batch.indices, learner.step(batch).priorities)
        learner.update_target(n_steps=1)
    q_values = Actor(learner.policy).q_values(np.float32([[0], [1], [2]]))
    np.testing.assert_allclose(q_values, [[0.25, 0.25], [0.5, 0.5], [0, 1]], atol=0.02)


def test_a_pickled_actor_acts_alike_in_another_process_and_takes_new_weights(tmp_path):
    actor = Actor(make_policy(head="implicit", n_atoms=4, noisy=True), ActorConfig(exploration="boltzmann"))
    weights = make_policy(head="implicit", n_atoms=4, noisy=True).q_net.state_dict()
    observations = np.linspace(-3, 3, 50, dtype=np.float32)[:, None]
    (tmp_path / "sent").write_bytes(pickle.dumps((actor, weights, observations)))
    script = """
import pickle
actor, weights, observations = pickle.load(open("sent", "rb"))
assert not hasattr(actor.policy, "optimizer") and not hasattr(actor.policy, "q_net_target")
first = actor.act(observations, 0.5)[0].tolist()
actor.load_weights(weights)
print([first, actor.q_values(observations).tolist()])
"""
    actions, q_values = ast.literal_eval(run_python("-c", script, cwd=tmp_path))
    assert actions == actor.act(observations, 0.5)[0].tolist()
    assert set(actions) == {0, 1}
    assert not np.allclose(q_values, actor.q_values(observations), atol=1e-3)
    actor.load_weights(weights)
    np.testing.assert_allclose(q_values, actor.q_values(observations), atol=1e-6)
    assert actor.policy.optimizer and actor.policy.q_net_target  # noqa: PT018  (Pickling took nothing from it.)


@pytest.mark.parametrize("capacity", [7, 64])
def test_two_streams_at_their_own_paces_share_one_replay(capacity):
    buffer, places, added = small_buffer(capacity), {"slow": 0, "fast": 100}, []
    for stream in np.random.default_rng(0).choice(list(places), 40, p=[0.3, 0.7]):
        buffer.add_steps(step_from(places[stream], reward=places[stream]), [stream])
        added.append(places[stream])
        places[stream] += 1
    batch = everything(buffer)
    assert sorted(flat(batch.observations)) == sorted(added[-capacity:])
    for start, end, reward in zip(
        *map(flat, (batch.observations, batch.next_observations, batch.rewards)), strict=True
    ):
        assert end == min(start + 3, places["slow" if start < 100 else "fast"])
        assert reward == sum(0.5**delay * (start + delay) for delay in range(int(end - start)))


def test_a_late_priority_does_not_reach_a_slot_that_has_been_overwritten():
    buffer = small_buffer(4)
    for place in range(4):
        buffer.add_steps(step_from(place))
    batch = buffer.transitions(np.arange(4))
    buffer.add_steps(step_from(4))
    buffer.update_priorities(batch.indices, [0.25] * 4, batch.sampled_at)
    assert buffer.sampler.state_dict()["priorities"].tolist() == [1, 0.25, 0.25, 0.25]


def test_the_parts_states_are_all_that_a_run_needs_to_go_on():
    def parts():
        policy = make_policy(noisy=True)
        return Actor(policy), corridor(), Learner(policy, LearnerConfig(tau=0.5, target_update_interval=3))

    def run(actor, buffer, learner):
        for place in range(10):
            buffer.add_steps(step_from(place, 1.0, actor.act(np.float32([place]), 0.5)[0]))
            batch = buffer.sample(8)
            buffer.update_priorities(batch.indices, learner.step(batch).priorities)
            learner.update_target(n_steps=1)
        return learner.policy.state_dict()

    first, second = parts(), parts()
    run(*first)
    for source, part in zip(first, second, strict=True):
        part.load_state_dict(source.state_dict())
    th.testing.assert_close(copy.deepcopy(run(*first)), run(*second), rtol=0, atol=0)


def imports_by_folder():
    """What each top-level module or folder of the package imports from the others when it runs."""
    root, imports = Path(sb3_dqnplus.__file__).parent, {}
    for file in root.rglob("*.py"):
        folder = file.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.parse(file.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sb3_dqnplus"):
                names = {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names}
                imports.setdefault(folder, set()).update(names - {folder})
    return imports


def test_imports_run_one_way_and_the_three_parts_know_nothing_of_each_other():
    imports, parts = imports_by_folder(), {"acting", "replay", "learning"}
    order = list(TopologicalSorter(imports).static_order())  # It raises at a cycle.
    assert all(order.index(part) < order.index("dqn_plus") and not imports[part] & parts for part in parts)
    assert imports["envs"] <= {"arguments"}
