"""The modules that a tape may record: each does the same operations on every call, in any mode."""

from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_dqnplus.networks.dueling import DuelingLayer, DuelingQNetwork
from sb3_dqnplus.networks.extractors import FrozenLakeCNN, MsPacmanCNN

PLAIN_MODULES = frozenset(
    {QNetwork, DuelingQNetwork, DuelingLayer, FlattenExtractor, CombinedExtractor}
    | {NatureCNN, FrozenLakeCNN, MsPacmanCNN, nn.Conv2d}
    | {nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear}
    | {nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh}
)
