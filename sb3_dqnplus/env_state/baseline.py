"""Remembers how some envs were built, so that only what changes afterwards is saved.

Each mutable object that they were built with is a node, named by the path that leads to it. A node is saved as a
reference and restored in place, so whatever shared it still does.
"""

import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym

from sb3_dqnplus.env_state import pickling, slots
from sb3_dqnplus.env_state.pickling import IMMUTABLE, Digest, Path
from sb3_dqnplus.env_state.slots import Key, Moving
from sb3_dqnplus.formats.pickles import is_unimportable

# An unchanged slot up to this many bytes is saved too, as the new env's reset may give it another value.
LARGEST_SPARE = 2**16
# If the user has edited a slot up to this size, its episode goes on. Larger ones are data, and need a new episode.
LARGEST_CONSTANT = 200
N_TRIAL_RESETS = 10

MEMBER = "member"

type Slot = tuple[Path, Any]
# Whether the envs had been played before, the members of containers that the pickle refers to, and the pickle.
type Changes = tuple[bool, list[tuple], bytes]


class Outcome(NamedTuple):
    """The names of what the run left alone, and the new envs have otherwise. Both keep their new values."""

    edited_constants: list[str]
    edited_data: list[str]


def layers(env: gym.Env) -> list[gym.Env]:
    """An env, and every env that it holds."""
    found = [env]
    for layer in found:
        for held in vars(layer).values():
            if isinstance(held, gym.Env) and id(held) not in map(id, found):
                found.append(held)
    return found


def unpatched(class_name: str) -> str:
    """Importing rl-zoo3 swaps gymnasium's TimeLimit for a PatchedTimeLimit with the same state."""
    return class_name.removeprefix("Patched")


def _own_packages(kinds: set[type]) -> set[str]:
    """Those of the envs' classes. Beside a lone script, they include the other scripts in its folder."""
    packages = {kind.__module__.partition(".")[0] for kind in kinds}
    files = {name: getattr(module, "__file__", None) for name, module in sys.modules.copy().items() if "." not in name}
    folders = {name: os.path.dirname(file) for name, file in files.items() if isinstance(file, str)}
    own_folders = {folders.get(name) for name in packages - sys.stdlib_module_names}
    return packages | {name for name, folder in folders.items() if folder in own_folders}


def _name(slot: Slot) -> str:
    steps = [str(step) for step in (*slot[0][1:], slot[1]) if not isinstance(step, Key)]
    return ".".join(steps).removeprefix("env." * next((n for n, step in enumerate(steps) if step != "env"), 0))


class Baseline:
    """Raises an error for envs that hold more than plain data."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots
        kinds = {kind for root in roots for layer in layers(root) for kind in type(layer).__mro__}
        self._known = pickling.Known(pickling.PLAIN_PACKAGES | _own_packages(kinds))
        # If they were played before, what looks like an edit may be left over from that.
        self._is_played = any(vars(layer).get("_np_random") for root in roots for layer in layers(root))
        self._nodes: dict[Path, Any] = {}
        self._covered: set[int] = set()  # Wrappers whose `get_state` must speak for the env inside.
        self._find_nodes()
        self._digests = {
            (path, key): self._digest(key, value).value
            for path in self._nodes
            for key, value in self._read(path).items()
            if not isinstance(value, Moving)
        }

    def _read(self, path: Path) -> dict[Any, Any]:
        state = slots.read(node := self._nodes[path])
        return {key: value for key, value in state.items() if key != "env" or id(node) not in self._covered}

    def _digest(self, key: Any, value: Any) -> Digest:
        return Digest(value, self._known, is_whole=key is Key.OPAQUE)

    def _find_nodes(self) -> None:
        """Name what can be reached now, except under a path that is taken."""
        queue: deque[tuple[Path, Any]] = deque(((place,), root) for place, root in enumerate(self._roots))
        seen = set()
        while queue:
            path, value = queue.popleft()
            if (
                id(value) in seen
                or isinstance(value, IMMUTABLE)
                or (inspect.isroutine(value) and not is_unimportable(value))
            ):
                continue
            if not isinstance(value, tuple):
                seen.add(id(value))
                if id(value) not in self._known.paths:
                    if path in self._nodes:
                        continue
                    self._add(path, value)
                path = self._known.paths[id(value)]
            queue.extend(((*path, key), held) for key, held in self._members(path, value))

    def _add(self, path: Path, node: Any) -> None:
        if slots.package(node) not in self._known.packages and type(node).__name__ != "ALEInterface":
            raise TypeError(f"it holds a {type(node).__module__}.{type(node).__name__}")
        self._nodes[path], self._known.paths[id(node)] = node, path
        if isinstance(node, gym.Wrapper) and slots.offers_state(node):
            try:
                Baseline([node.env])
            except Exception:
                self._covered.add(id(node))

    def _members(self, path: Path, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(value, tuple | list | deque):
            yield from enumerate(value) if len(value) <= slots.MOST_ITEMS else ()
        else:
            yield from ((key, held) for key, held in self._read(path).items() if not isinstance(key, Key))

    def _forget_changed_opaques(self) -> None:
        """From now on they are saved by value, and so whatever holds one has changed too."""
        opaque = [path for path, key in self._digests if key is Key.OPAQUE]
        while changed := [
            path
            for path in opaque
            if self._digest(Key.OPAQUE, self._nodes[path]).value != self._digests[path, Key.OPAQUE]
        ]:
            for path in changed:
                opaque.remove(path)
                del self._known.paths[id(self._nodes.pop(path))], self._digests[path, Key.OPAQUE]

    def changes(self) -> Changes:
        self._forget_changed_opaques()
        paths = [(place,) for place in range(len(self._roots))]
        reached, values, digests = set(paths), {}, {}
        for path in paths:
            for key, value in self._read(path).items():
                values[path, key] = value.read() if isinstance(value, Moving) else value
                digests[path, key] = digest = self._digest(key, values[path, key])
                paths += [each for each in dict.fromkeys(digest.referred) if each not in reached]
                reached.update(digest.referred)
        same = {slot for slot, each in digests.items() if each.value == self._digests.get(slot)}
        same = {slot for slot in same if digests[slot].is_ordered or slot[1] is Key.OPAQUE}
        held = {member for slot in digests.keys() - same for member in digests[slot].members}

        # What was taken out of an unchanged container must be the new container's own member, and not a copy.
        borrowed: dict[int, Path] = {}
        for slot in same:
            own = [] if slots.package(values[slot]) == "pandas" else list(enumerate(digests[slot].members))
            lent = {member: (MEMBER, slot, place) for place, member in own if member in held}
            borrowed |= lent
            if lent or slot[1] is Key.OPAQUE or digests[slot].size > LARGEST_SPARE:
                del values[slot]
        unchanged = {slot: (digests[slot].value, digests[slot].size) for slot in same}
        deleted = [slot for slot in self._digests if slot[0] in reached and slot not in digests]
        kinds = {path: type(self._nodes[path]).__name__ for path in paths}
        known = replace(self._known, paths=self._known.paths | borrowed)
        members = [(*path, unchanged[path[1]][0]) for path in borrowed.values()]
        return self._is_played, members, pickling.dumps((kinds, values, unchanged, deleted), known, held)

    def _borrowed(self, members: list[tuple]) -> dict[str, Any]:
        found, contents = {}, {}
        for _, slot, place, expected in members:
            if slot not in contents:
                digest = self._digest(slot[1], self._read(slot[0])[slot[1]])
                if digest.value != expected:
                    raise LookupError(f"it has other data in `{_name(slot)}` than it had")
                contents[slot] = list(digest.members.values())
            found[repr((MEMBER, slot, place))] = contents[slot][place]
        return found

    def apply(self, changes: Changes, reset: Callable[[], Any]) -> Outcome:
        """Make another run's `changes` to these envs.

        :param reset: Resets them. Some envs build parts of themselves only then.
        """
        was_played, members, pickled = changes
        reset()
        if was_played:  # Its paths may lead through what a reset builds.
            self._find_nodes()
        by_reference = {repr(path): node for path, node in self._nodes.items()} | self._borrowed(members)
        kinds, values, unchanged, deleted = pickling.loads(pickled, by_reference.get, self._known.code)
        for path, kind in kinds.items():
            if unpatched(type(self._nodes.get(path)).__name__) != unpatched(kind):
                raise LookupError(f"its `{_name((path, Key.STATE))}` is no longer a {kind}")

        # What differs was edited by the user, unless it is something that a reset sets.
        differing = edited = self._differing({slot: unchanged[slot][0] for slot in unchanged})
        for trial in range(N_TRIAL_RESETS + 1):
            if edited and trial:
                reset()
            edited = edited - self._differing({slot: self._digests.get(slot) for slot in edited})
        differing = self._differing({slot: unchanged[slot][0] for slot in unchanged}) if differing else differing

        # Inner objects come first, so that a wrapper's `set_state` has the last word.
        for path, key in sorted(values, key=lambda slot: -len(slot[0])):
            if (path, key) not in unchanged:
                self._digests.pop((path, key), None)  # It has changed, even if these envs were built with its value.
            if (path, key) not in unchanged or (path, key) in differing - edited:
                slots.write(self._nodes[path], key, values[path, key])
        for path, key in deleted:
            getattr(self._nodes[path], "__dict__", {}).pop(key, None)
        constants = {
            slot for slot in edited if unchanged[slot][1] <= LARGEST_CONSTANT and not (was_played or self._is_played)
        }
        data = (edited | differing - values.keys()) - constants
        return Outcome(*(sorted(set(map(_name, each))) for each in (constants, data)))

    def _differing(self, digests: dict[Slot, int | None]) -> set[Slot]:
        states = {path: self._read(path) for path in {path for path, _ in digests}}
        return {
            (path, key)
            for (path, key), digest in digests.items()
            if key not in states[path]
            or isinstance(value := states[path][key], Moving)
            or self._digest(key, value).value != digest
        }

    def apply_layers(self, data: bytes, own_layers: list[Any]) -> None:
        """Checkpoint formats 1 and 2 hold every attribute of each layer, and refer to layers by their place."""
        states = pickling.loads(data, dict(enumerate(own_layers)).get, self._known.code)
        for layer, state in zip(own_layers, states, strict=True):
            state.pop("_closures", None)
            if "_emulator" in state:
                layer.ale.restoreState(state.pop("_emulator"))
            vars(layer).update(state)
