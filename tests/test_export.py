import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus.cli import main
from sb3_dqnplus.export import export
from tests.toys import IMAGE, MIXED, VECTOR, Counter, Noise, Rota, small_model


@pytest.mark.parametrize(
    ("policy", "space", "kwargs"),
    [
        ("MlpPolicy", VECTOR, {"head": "implicit", "noisy": True}),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), {"head": "quantile", "dueling": False}),
        ("SmallCnnPolicy", IMAGE, {"head": "categorical", "layer_norm": True}),
        ("StripCnnPolicy", IMAGE, {"head": "categorical", "layer_norm": True}),
        ("MultiInputPolicy", MIXED, {}),
    ],
)
def test_onnxruntime_gives_the_q_values_at_any_batch_size(policy, space, kwargs, tmp_path):
    model = small_model(Noise(space), policy, **kwargs).learn(40)
    model.save(tmp_path / "model")
    main(["export", str(tmp_path / "model.zip"), str(tmp_path / "out.onnx")])
    session = onnxruntime.InferenceSession((tmp_path / "out.onnx").read_bytes())
    parts = space.spaces if space is MIXED else {"observations": space}
    for size in (1, 5):
        inputs = {key: np.array([part.sample() for _ in range(size)]) for key, part in parts.items()}
        q_values, actions = session.run(["q_values", "actions"], inputs)
        np.testing.assert_allclose(q_values, model.q_values(inputs.get("observations", inputs)), atol=1e-4)
        assert actions.tolist() == q_values.argmax(axis=1).tolist()


@pytest.mark.parametrize("is_saved", [False, True])
def test_normalization_and_the_first_action_are_built_in(is_saved, tmp_path):
    envs = VecNormalize(make_vec_env(lambda: Counter(start=5)), clip_obs=2)
    model = small_model(envs).learn(40)
    if is_saved:
        model.save(tmp_path / "model")
        main(["export", str(tmp_path / "model"), str(tmp_path / "out.onnx")])
    else:
        export(model, tmp_path / "out.onnx")
    raw = np.float32([[0], [17], [1000]])
    q_values, actions = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"observations": raw})
    np.testing.assert_allclose(q_values, model.q_values(envs.normalize_obs(raw)), atol=1e-5)
    assert actions.tolist() == (5 + q_values.argmax(axis=1)).tolist()


def test_a_model_is_never_written_over(tmp_path):
    small_model(Counter()).save(path := tmp_path / "model.zip")
    with pytest.raises(SystemExit, match=r"MODEL\.zip, then OUT\.onnx"):
        main(["export", str(path), str(path)])


def test_a_model_that_learned_with_masks_takes_them(tmp_path):
    small_model(Rota(start=3)).learn(20).save(tmp_path / "model")
    main(["export", str(tmp_path / "model"), str(tmp_path / "out.onnx")])
    inputs = {"observations": np.zeros((4, 1), np.float32), "action_masks": np.eye(4, dtype=bool)}
    assert onnxruntime.InferenceSession(tmp_path / "out.onnx").run(["actions"], inputs)[0].tolist() == [3, 4, 5, 6]
