import os
import shutil

import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.networks.layers import noise_on
from tests.toys import HEADS, IMAGE, MIXED, VECTOR, Noise, run_python, small_model

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
needs_cuda = pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA")


@pytest.mark.slow
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=needs_compiler), pytest.param("cuda", marks=needs_cuda)])
def test_compiled_updates_equal_eager_ones_under_a_changing_rate_and_after_a_load(device, tmp_path):
    def weights(compile):
        model = small_model(
            Noise(VECTOR),
            learning_rate=lambda remaining: 0.01 * remaining,
            prioritized=False,  # A priority that differs by rounding could change a draw.
            exploration_final_eps=1,
            policy_kwargs={"optimizer_kwargs": {"eps": 1e-4}},
            device=device,
            compile=compile,
        )
        model.learn(60).save(tmp_path / f"{compile}")
        return DQNPlus.load(tmp_path / f"{compile}", Noise(VECTOR), device=device).learn(60).policy.state_dict()

    th.testing.assert_close(weights(True), weights(False), rtol=0, atol=1e-4)


@pytest.mark.parametrize("space", [MIXED, spaces.MultiDiscrete([2, 3])])
def test_the_loss_is_one_graph_with_no_reads_back_to_the_host(space):
    model = small_model(Noise(space), "MultiInputPolicy", predict_rewards=space is not MIXED).learn(20)
    losses, batch = model.learner.fast_update().loss, model.replay_buffer.sample(8)
    th.testing.assert_close(th.compile(losses, backend="eager", fullgraph=True)(batch), losses(batch))


@pytest.mark.parametrize("head", HEADS)
def test_every_switch_stays_in_that_one_graph(head):
    switches = {"head": head, "noisy": True, "munchausen": True, "layer_norm": True, "random_shift": True}
    model = small_model(ActionMasker(Noise(IMAGE), lambda _: [1, 0, 1]), "SmallCnnPolicy", **switches).learn(20)
    losses, batch, results = model.learner.fast_update().loss, model.replay_buffer.sample(8), []
    th.compiler.reset()
    for function in (losses, th.compile(losses, backend="eager", fullgraph=True)):
        th.manual_seed(0)
        with noise_on():
            results.append(function(batch))
    th.testing.assert_close(*results)


@pytest.mark.slow
def test_compiling_without_a_compiler_says_so(tmp_path):
    script = """
from sb3_dqnplus import DQNPlus
try:
    DQNPlus("MlpPolicy", "CartPole-v1", compile=True, device="cpu").learn(120)
except RuntimeError as error:
    print(error)
"""
    bare = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert "`compile=True` needs a working C++ compiler" in run_python("-c", script, cwd=tmp_path, env=bare)
