"""The table of kinds. Built-in ones and users' own are both found here."""

import re
from collections.abc import Sequence

from pydantic import Field

from mera.core.errors import InputError, NewerFormatError
from mera.core.stored import Record
from mera.tiers.decoder.tier import DecoderBackend
from mera.tiers.encoder.kind import EncoderKind
from mera.tiers.experiences.tier import ExperiencesKind
from mera.tiers.hosted.kind import HostedKind
from mera.tiers.protocol import DECODER, ENCODER, EXPERIENCES, HOSTED, TIER_NAME, TierBackend, TierKind, TierSpec
from mera.verify.plugins import Plugin

BUILT_IN: dict[str, TierBackend] = {
    EXPERIENCES: ExperiencesKind(),
    ENCODER: EncoderKind(),
    DECODER: DecoderBackend(),
    HOSTED: HostedKind(),
}
"""Cheapest first. The last two have no `fit`, since they need a cycle's own rounds or its trial."""


class CascadeSettings(Record, frozen=True):
    tiers: tuple[str, ...] = Field(
        tuple(BUILT_IN),
        min_length=1,
        description="The kinds that a cycle fits, cheapest first. `hosted` needs `hosted.models`. "
        "One of your own is `module:Class`.",
    )


def pin_kinds(names: Sequence[str]) -> dict[str, Plugin | None]:
    """By the tier's name, in the cascade's order. Experiences cost nothing, so they always come first."""
    pinned: dict[str, Plugin | None] = {}
    for given in sorted(names, key=lambda name: name != EXPERIENCES):
        if given not in BUILT_IN and ":" not in given:
            raise InputError(
                f"cascade.tiers has {given!r}. Use {', '.join(BUILT_IN)}, or name a kind of your own as module:Class."
            )
        plugin = None if given in BUILT_IN else Plugin.pin(given)
        name = _own_kind(plugin).name if plugin else given
        if name in pinned or (plugin and name in BUILT_IN):
            raise InputError(f"cascade.tiers has {given!r}, but the name {name!r} is taken. Each tier needs its own.")
        pinned[name] = plugin
    return pinned


def backend_of(spec: TierSpec) -> TierBackend:
    if spec.plugin:
        return _own_kind(spec.plugin)
    if spec.name not in BUILT_IN:
        raise NewerFormatError(f"The state has a tier of the kind {spec.name!r}, which is new. Upgrade mera-ops.")
    return BUILT_IN[spec.name]


def _own_kind(plugin: Plugin) -> TierKind:
    kind = plugin.find()
    if not (isinstance(kind, type) and issubclass(kind, TierKind)):
        raise InputError(f"{plugin.name} must be a subclass of mera.tiers.TierKind. See docs/concepts/tiers.md.")
    if not re.fullmatch(TIER_NAME, str(getattr(kind, "name", ""))):
        raise InputError(f"{plugin.name} needs a `name` of up to 32 small letters, digits and underscores.")
    try:
        return kind()
    except TypeError as error:
        raise InputError(f"{plugin.name} can't be made: {error}. See docs/concepts/tiers.md.") from error
