"""What a later cycle trains on: what the adapter has not seen, what it missed, and enough of what it knew."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from mera.train.packing import Example

_LEAST_HARD = 0.1
"""Of the room. Beyond it unseen examples come first: they are as likely to be hard, and are no repeat."""


@dataclass(frozen=True)
class Mix:
    unseen: list[Example]
    hard: list[Example]
    old: list[Example]

    @property
    def examples(self) -> list[Example]:
        return [*self.unseen, *self.hard, *self.old]


def mix(examples: Sequence[Example], knew: Mapping[str, bool], room: int, old_share: float, seed: int) -> Mix:
    """`knew` says whether the adapter gave a slice's answer when it last met it, least recent first.

    `room` is about how many examples there is time for. Unseen examples are a sample of all the traffic, so they
    count towards `old_share`.
    """
    by_id = {example.slice_id: example for example in examples}
    unseen = [example for example in examples if example.slice_id not in knew]
    # The latest misses were made by the best student, so they are the likeliest to be hard still.
    missed = [by_id[id] for id in reversed(list(knew)) if id in by_id and not knew[id]]
    wanted = max(room * _LEAST_HARD, (room - len(unseen)) * (1 - old_share))
    hard = missed[: math.ceil(wanted)]
    unseen = _whole_tapes(unseen, room - len(hard), random.Random(seed))
    known = _by_turns([example for example in examples if knew.get(example.slice_id)], random.Random(seed))
    old = known[: max(0, math.ceil(len(hard) * old_share / (1 - old_share)) - len(unseen))]
    # However few they are, what the adapter knew of one signature must not be crowded out by the others.
    present = {example.signature for example in (*unseen, *old)}
    return Mix(unseen, hard, old + list({e.signature: e for e in known if e.signature not in present}.values()))


def _whole_tapes(examples: Sequence[Example], count: int, rng: random.Random) -> list[Example]:
    tapes: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        tapes[example.tape_id].append(example)
    shuffled = rng.sample(list(tapes.values()), len(tapes))
    return [example for tape in shuffled for example in tape][: max(0, count)]


def _by_turns(examples: Sequence[Example], rng: random.Random) -> list[Example]:
    """Shuffled, with the signatures taking turns."""
    groups: dict[str, list[Example]] = defaultdict(list)
    for example in rng.sample(list(examples), len(examples)):
        groups[example.signature].append(example)
    return [example for turn in zip_longest(*groups.values()) for example in turn if example]
