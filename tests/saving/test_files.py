import io
import re

import numpy as np
import pytest

from sb3_dqnplus import DQNPlus
from sb3_dqnplus.formats import migrations
from tests.toys import Counter, small_model

OPENERS = {
    "model.zip": DQNPlus.load,
    "buffer.pkl": lambda path: small_model(Counter()).load_replay_buffer(path),
    "checkpoint.zip": lambda path: DQNPlus.resume(path.parent, Counter()),
}


def save_all(folder):
    model = small_model(Counter(), checkpoint_dir=folder).learn(200)
    model.save(folder / "model"), model.save_replay_buffer(folder / "buffer")
    return model


@pytest.mark.parametrize("name", OPENERS)
def test_a_cut_off_or_corrupt_file_is_named(name, tmp_path):
    save_all(tmp_path)
    whole = (path := tmp_path / name).read_bytes()
    places = (len(whole) * np.array([0.1, 0.3, 0.5, 0.7, 0.9])).astype(int)
    flipped = [whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in places]
    for damaged in [b"", b"not what it claims", *(whole[:place] for place in places), *flipped]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{re.escape(str(path))}: it is cut off, corrupt"):
            OPENERS[name](path)


@pytest.mark.parametrize("name", OPENERS)
def test_a_newer_file_is_named(name, tmp_path, monkeypatch):
    for version in ("MODEL_VERSION", "BUFFER_VERSION"):
        monkeypatch.setattr(migrations, version, 99)
    save_all(tmp_path)
    monkeypatch.undo()
    with pytest.raises(ValueError, match=f"{name}: it has format 99, newer than .* upgrade"):
        OPENERS[name](tmp_path / name)


def test_streams_work_as_in_sb3(tmp_path):
    model, model_stream, buffer_stream = save_all(tmp_path), io.BytesIO(), io.BytesIO()
    model.save(model_stream), model.save_replay_buffer(buffer_stream)
    model_stream.seek(0), buffer_stream.seek(0)
    loaded = DQNPlus.load(model_stream)
    loaded.load_replay_buffer(buffer_stream)
    assert (loaded.num_timesteps, loaded.replay_buffer.size()) == (200, 200)
