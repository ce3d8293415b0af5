"""How far a run has come: in its warm-up, its schedules and its rollout. It lasts across calls of `learn`."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

# Earlier steps that would make up less than this share of the run were only a trial of it.
LARGEST_TRIAL = 0.1
# Acting and updating push each other out of the processor's cache. Once a short delay no longer matters, updates are
# made this many at a time.
BURST, STEPS_BEFORE_BURSTS = 8, 2000
# An agent that logs have taught explores no more than this, and is let go of them over this share of its online run.
MOST_GUIDED_EXPLORATION, GUIDED_SHARE = 0.1, 0.5
FIRST_HORIZON, LONGEST_WARMING_HORIZON = 2, 1000  # In steps.


class Guidance(NamedTuple):
    """How strongly demonstrations and the agent's own best episodes are imitated, and logged values held down."""

    imitation: float
    self_imitation: float
    conservatism: float


@dataclass
class Annealing:
    """The place of one schedule. Its `share` goes from 0 to 1 over a run, and a later run does not move it back."""

    share: float = 0.0
    offset: int = 0  # The steps since the schedule began, less the model's `num_timesteps`.

    def n_steps(self, num_timesteps: int) -> int:
        return max(num_timesteps + self.offset, 0)

    def restart(self, num_timesteps: int) -> None:
        self.share, self.offset = 0.0, -num_timesteps

    def plan(self, num_timesteps: int, n_planned: int, resets_count: bool) -> None:
        """Get ready for `n_planned` more steps."""
        n_steps = self.n_steps(num_timesteps)
        if n_steps < LARGEST_TRIAL * (n_steps + n_planned):
            self.share = 0.0
        if resets_count:
            self.offset = n_steps

    def advance(self, num_timesteps: int, total_timesteps: int) -> None:
        n_done = num_timesteps if self.offset >= 0 else self.n_steps(num_timesteps)
        n_left = total_timesteps - num_timesteps
        if (share := n_done / (n_done + n_left) if n_left > 0 else float(n_done > 0)) > self.share:
            self.share = share


@dataclass
class Progress:
    epsilon: Annealing = field(default_factory=Annealing)
    beta: Annealing = field(default_factory=Annealing)
    release: Annealing = field(default_factory=Annealing)  # From the logged actions.
    horizon: Annealing = field(default_factory=Annealing)
    n_earlier_steps: int = 0  # Those taken before `num_timesteps` last started again.
    call_start: int = 0  # The `num_timesteps` at which the latest call of `learn` began, before any resuming.
    n_collected: int = 0  # Transitions that count towards the warm-up.
    n_added_seen: int = 0  # What the buffer's own count should be, if no one else has added to it.
    has_updated: bool = False
    n_rewards: int = 0  # The env's that were not 0.
    has_other_rewards: bool = False  # Whether the buffer had some before the env gave any, as with demonstrations.
    has_demonstrations: bool = False
    has_learned_offline: bool = False
    is_offline: bool = False  # In the latest call.
    default_gamma_warmup: float | None = None  # Until the first update.
    update_credit: float = 0.0
    # Of a rollout that was stopped part way: its steps over all envs, and its episodes.
    rollout_steps: int = 0
    rollout_episodes: int = 0

    def restart(self, num_timesteps: int, n_logged: int) -> None:
        self.epsilon.restart(num_timesteps)
        self.beta.restart(num_timesteps)
        self.n_collected, self.has_updated = n_logged, False
        self.n_added_seen = max(self.n_added_seen, n_logged)

    def count_steps(self, n_steps: int) -> None:
        self.n_collected += n_steps
        self.n_added_seen += n_steps

    @property
    def annealings(self) -> tuple[Annealing, ...]:
        return self.epsilon, self.beta, self.release, self.horizon

    def begin(self, is_offline: bool, num_timesteps: int) -> None:
        """Offline updates use up none of the schedules of the online steps that follow them."""
        if self.is_offline and not is_offline:
            for annealing in self.annealings:
                annealing.restart(num_timesteps)
        self.is_offline = is_offline
        self.has_learned_offline |= is_offline

    def default_exploration(self, scheduled: float) -> float:
        """While rewards are few, there is little to exploit, and the few may mislead."""
        if self.has_demonstrations or self.has_learned_offline:
            return min(scheduled, MOST_GUIDED_EXPLORATION)
        return scheduled if self.has_other_rewards else max(scheduled, (1 + self.n_rewards) ** -0.5)

    def guidance(self) -> Guidance:
        strength = 1.0 if self.is_offline else max(1 - self.release.share / GUIDED_SHARE, 0.0)
        is_taught = self.has_demonstrations
        return Guidance(strength * is_taught, (1 - self.release.share) * is_taught, strength * self.has_learned_offline)

    def warming_gamma(self, gamma: float, warmup: float) -> float:
        """The horizon, 1 / (1 - gamma), grows by the same factor at each step, as in BBF (Schwarzer et al., 2023)."""
        if (share := self.horizon.share / warmup) >= 1:
            return gamma
        last_horizon = 1 / max(1 - gamma, 1 / LONGEST_WARMING_HORIZON)
        return min(1 - 1 / (FIRST_HORIZON ** (1 - share) * last_horizon**share), gamma)

    def count_rows_added_by_hand(self, n_added: int) -> None:
        self.n_collected += max(n_added - self.n_added_seen, 0)
        self.n_added_seen = n_added

    def cooling(self, cooldown: float, num_timesteps: int, total_timesteps: int) -> float:
        """The share of the learning rate to use, which falls to 0 over the last `cooldown` of a call of `learn`."""
        n_cooling = cooldown * (total_timesteps - self.call_start)
        return min(max(total_timesteps - num_timesteps, 0) / n_cooling, 1.0) if n_cooling > 0 else 1.0

    def is_warming_up(self, learning_starts: int) -> bool:
        return not self.has_updated and self.n_collected < learning_starts

    def take_updates(self, n_asked: float, learning_starts: int, fill: float, may_wait: bool) -> int:
        """How many of `n_asked` updates to make now.

        :param fill: What the buffer holds, as a share of `learning_starts`. It is below 1 only after a buffer was lost.
            Updates thin out in proportion, so that no transition is replayed more often than usual.
        :param may_wait: Whether they may be saved up for a burst.
        """
        if not self.has_updated and self.n_collected <= learning_starts:
            return 0
        self.update_credit += n_asked * min(fill, 1.0)
        if may_wait and self.n_collected > STEPS_BEFORE_BURSTS and self.update_credit < BURST:
            return 0
        n_updates, self.update_credit = divmod(self.update_credit, 1)
        self.has_updated |= n_updates > 0
        return int(n_updates)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: Annealing(**each) if isinstance(each, dict) else each for name, each in state.items()})
