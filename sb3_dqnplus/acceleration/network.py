"""Decides which speed tricks a policy's networks can take."""

import math
from collections.abc import Hashable
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_dqnplus.acceleration.fingerprint import Fingerprint
from sb3_dqnplus.acceleration.images import DictFeeder, Feeder
from sb3_dqnplus.acceleration.tape import Tapes
from sb3_dqnplus.config import AccelerationConfig
from sb3_dqnplus.networks.hooks import is_untouched
from sb3_dqnplus.networks.q_network import QNetworkPlus
from sb3_dqnplus.spaces.observations import image_keys

# A tape keeps every intermediate result, and on a large batch the arithmetic dominates anyway.
LARGEST_TAPED_BATCH = 1024
# Weights times batch size, below which a second thread or a GPU costs an MLP more than it saves.
LEAST_SHARED_WORK = 10_000_000


def has_image_layers(q_net: Any) -> bool:
    extractor = getattr(q_net, "features_extractor", None)
    return bool(extractor is not None and image_keys(q_net.observation_space) and list(extractor.parameters()))


def is_small(q_net: Any, batch_size: int) -> bool:
    """Whether an update is fastest on one CPU thread."""
    # A convolution uses each weight many times.
    work = math.inf if has_image_layers(q_net) else batch_size * sum(map(th.numel, q_net.parameters()))
    return work < LEAST_SHARED_WORK


def _has_our_forward(q_net: Any) -> bool:
    """Whether no code of a user's would see its observations, or what the head makes of them."""
    is_ours = all(getattr(type(q_net), name, None) is getattr(QNetworkPlus, name) for name in _ENTRY_POINTS)
    return is_ours and is_untouched(q_net)


_ENTRY_POINTS = ("__call__", "forward", "extract_features")


class FastNetworks:
    """The tricks that hold for the networks `names` of `policy`, for as long as it `is_current`.

    :param key: Anything else that must stay the same.
    """

    def __init__(self, policy: DQNPolicy, names: list[str], config: AccelerationConfig, key: Hashable = None) -> None:
        policy.set_training_mode(False)
        self._policy, self._settings, self._key = policy, dict(vars(config)), key
        q_nets = [getattr(policy, name) for name in names]
        self.fingerprints = [Fingerprint(policy, name, name == "q_net" and len(names) > 1) for name in names]
        self.has_images = has_image_layers(q_nets[0])
        self.is_plain = all(each.is_plain for each in self.fingerprints)
        kinds = {(weight.device.type, weight.dtype) for each in self.fingerprints for weight in each.weights}
        self._tapes, self.largest_taped_batch = Tapes(), 0
        if self.is_plain and kinds == {("cpu", th.float32)} and config.uses("tape"):
            # Which images repeat differs from batch to batch.
            self.largest_taped_batch = 1 if self.has_images else LARGEST_TAPED_BATCH

        self._feeder: Feeder | DictFeeder | None = None
        self._bypassed = list(q_nets)
        if config.accelerate and all(map(_has_our_forward, q_nets)):
            extractors = [q_net.features_extractor for q_net in q_nets]
            if all(type(whole) is CombinedExtractor and is_untouched(whole) for whole in extractors):
                self._feeder = DictFeeder(q_nets, config)
                self._bypassed += extractors
            else:
                self._feeder = Feeder(q_nets, config)

    def is_current(self, policy: DQNPolicy, config: AccelerationConfig, key: Hashable = None) -> bool:
        if policy is not self._policy or key != self._key or vars(config) != self._settings:
            return False
        for fingerprint in self.fingerprints:  # noqa: SIM110  (It runs at every step, and a loop is the fastest.)
            if not fingerprint.is_current():
                return False
        return True

    def prepare(self, observations: Any, bf16: bool = False) -> Any:
        """What to give any of the networks in place of `observations`."""
        # A fingerprint does not see every change to a network that is not plain.
        if self._feeder is None or not (self.is_plain or all(map(is_untouched, self._bypassed))):
            return observations
        return self._feeder(observations, bf16)
