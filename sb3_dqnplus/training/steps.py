"""The model's methods on either side of an env step: choosing its actions, and storing what came of them."""

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dqnplus.spaces.observations import join, split
from sb3_dqnplus.vec_envs import masks

if TYPE_CHECKING:
    from sb3_dqnplus.dqn_plus import DQNPlus


def sample_action(self: DQNPlus, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> tuple[Any, Any]:
    is_warm_up = self._progress.is_warming_up(learning_starts)
    obs: Any = self._last_obs
    legal = self._masks_in(obs) if self._masks is None else self._masks
    if is_warm_up or getattr(self.predict, "__func__", None) is self._our_predict:
        rate, starts = self.exploration_rate, self._last_episode_starts
        obs = self._network_input(obs) if self._saved_scaling else obs
        actions, self._next_state = self.actor.act(obs, rate, legal, starts, self._state, is_warm_up=is_warm_up)
    else:
        actions = _ask_own_predict(self, obs, legal)
    return actions, actions


def _ask_own_predict(model: DQNPlus, obs: Any, legal: np.ndarray | None) -> np.ndarray:
    """A subclass explores in `predict`, as in SB3. It may take only SB3's arguments."""
    core: Any = model.actor.core
    kwargs: dict[str, Any] = {"state": model._state, "episode_start": model._last_episode_starts} if core else {}
    if legal is not None:
        obs = masks.attached(obs, legal)
        kwargs |= {"action_masks": legal} if "action_masks" in inspect.signature(model.predict).parameters else {}
    model._is_choosing = True
    try:
        actions, state = model.predict(obs, deterministic=False, **kwargs)
    finally:
        model._is_choosing = False
    name, actions = type(model).__name__, np.asarray(actions)
    if legal is not None and not model.actor.codec.allows(actions, legal).all():
        raise ValueError(
            f"{name}.predict chose an illegal action. Give it an `action_masks` argument and keep "
            "to that, or pass the observation on unchanged to `super().predict`."
        )
    if core and (state is None or state is model._state):
        raise ValueError(f"{name}.predict must return the next state of the LSTM, which `super().predict` gives.")
    # It may have changed the action that `super().predict` gave.
    model._next_state = core and core.after(state, model.actor.codec.to_choices(actions))
    return actions


def store_transition(
    self: DQNPlus, replay_buffer: Any, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
) -> None:
    """The buffer keeps what VecNormalize has not scaled, and scales it when sampling."""
    normalizer = self._vec_normalize_env
    scaler = normalizer if normalizer is not None and normalizer.norm_obs else None
    obs: Any = self._last_original_obs if scaler else self._last_obs
    raw_obs = scaler.get_original_obs() if scaler else new_obs
    reward = reward if normalizer is None else normalizer.get_original_reward()
    last_masks = next_masks = self._masks
    if last_masks is not None:
        self._masks = self._feed.new_masks if self._feed else masks.current(self.env, self.actor.codec)
        next_masks = masks.after_step(self.actor.codec, self._masks, dones, infos)
    next_obs = _final_observations(raw_obs, dones, infos, scaler)
    replay_buffer.add(obs, next_obs, buffer_action, reward, dones, infos)  # A subclass may override SB3's `add`.
    if last_masks is not None:
        replay_buffer.add_masks(last_masks, next_masks)
    if self._state is not None and (core := self.actor.core):
        replay_buffer.add_states(core.packed(self._state, None, self.n_envs))
    self._last_obs, self._last_original_obs, self._state = new_obs, raw_obs, self._next_state


def _final_observations(new_obs: Any, dones: np.ndarray, infos: Any, scaler: VecNormalize | None) -> Any:
    """A copy of `new_obs` with, where an env was reset, the observation that its episode ended on.

    :param scaler: What has scaled those, if anything.
    """
    parts = {key: np.array(part) for key, part in split(new_obs).items()}
    for env in dones.nonzero()[0].tolist():
        if (final := infos[env].get("terminal_observation")) is not None:
            for key, part in split(scaler.unnormalize_obs(final) if scaler else final).items():
                if key in parts:
                    # Unscaling a whole number may fall just short of it.
                    parts[key][env] = np.rint(part) if scaler and parts[key].dtype.kind != "f" else part
    return join(parts)
