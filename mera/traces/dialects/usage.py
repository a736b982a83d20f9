"""Token counts. Providers differ over whether the input includes what was cached; ours always does."""

from typing import Any

from mera.core.slices import Usage
from mera.core.values import Json
from mera.traces.loose import as_count, as_object, first


def usage_of(value: Any) -> Usage | None:
    if not (counts := as_object(value)):
        return None
    received = as_count(counts.get("completion_tokens")) or _count(counts, "output_tokens", "outputTokens")
    if sent := as_count(counts.get("prompt_tokens")):
        cached = as_count(as_object(counts.get("prompt_tokens_details")).get("cached_tokens"))
        return counted(sent, received, cached or _count(counts, "prompt_cache_hit_tokens", "cache_read_input_tokens"))
    if sent := _count(counts, "promptTokenCount", "prompt_token_count"):
        received = _count(counts, "candidatesTokenCount", "candidates_token_count")
        received += _count(counts, "thoughtsTokenCount", "thoughts_token_count")
        return counted(sent, received, _count(counts, "cachedContentTokenCount", "cached_content_token_count"))
    sent = _count(counts, "input_tokens", "inputTokens")
    if details := as_object(first(counts, "input_tokens_details", "input_token_details")):
        return counted(sent, received, _count(details, "cached_tokens", "cache_read"))
    cached = _count(counts, "cache_read_input_tokens", "cacheReadInputTokens")
    written = _count(counts, "cache_creation_input_tokens", "cacheWriteInputTokens")
    return counted(sent + cached + written, received, cached)


def counted(sent: Any, received: Any, cached: Any = 0) -> Usage | None:
    sent, received, cached = as_count(sent), as_count(received), as_count(cached)
    if cached > sent:  # So this source leaves the cached tokens out.
        sent += cached
    # Proxies write zeros where they were told nothing.
    return Usage(sent, received, cached) if sent and received else None


def _count(counts: Json, *keys: str) -> int:
    return as_count(first(counts, *keys))
