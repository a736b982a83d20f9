"""The encoder tier's two torch models, and their export to ONNX. Nothing that serves imports this."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from mera.tiers.encoder.bert import save_model
from mera.tiers.encoder.fields import FIRST_VALUE
from mera.tiers.encoder.normalising import MAX_MEANINGS
from mera.tiers.encoder.shapes import Form

_WIDTH, _HEADS, _AGES = 128, 4, 32
_DILATIONS = (1, 2, 4)
_DROPOUT = 0.1
_NEVER = -1e4


class Backbone(nn.Module):
    """A pretrained encoder. It gives a text's mean vector, and then one for each token."""

    def __init__(self, folder: Path, *, is_tuned: bool = False) -> None:
        from transformers import AutoModel

        super().__init__()
        loaded: Any = AutoModel.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        self.model, info = loaded
        if missing := [name for name in info["missing_keys"] if not name.startswith("pooler.")]:
            raise ValueError(f"{len(missing)} weights are missing")
        # Never trained. In half precision, it is half of a state's size.
        self.table = self.model.get_input_embeddings().requires_grad_(False).half()
        self.width: int = self.model.config.hidden_size
        self._is_tuned = is_tuned
        self.capital = nn.Parameter(torch.zeros(self.table.embedding_dim))

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """A token that starts with a capital letter is negative, since an uncased vocabulary loses that."""
        embedded = self.table(tokens.abs()).float() + (tokens < 0)[..., None] * self.capital
        output = self.model(inputs_embeds=embedded, attention_mask=mask, output_hidden_states=True)
        last, layers = output.last_hidden_state, output.hidden_states
        whole = last.mean(1) if mask is None else (last * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        # A sentence model's last layer blurs its tokens into their sentence, until it is fine-tuned.
        by_token = last if self._is_tuned else (last + layers[len(layers) // 2]) / 2
        return torch.cat([whole[:, None], by_token[:, 1:]], 1)

    def export(self, path: Path) -> None:
        axes = {"tokens": {0: "texts", 1: "length"}, "vectors": {0: "texts", 1: "length"}}
        _export(self, {"tokens": torch.ones((2, 5), dtype=torch.long)}, ["vectors"], axes, path, self.width)


class _Attention(nn.Module):
    """Each message of a request looks at the others."""

    def __init__(self) -> None:
        super().__init__()
        self.before, self.between = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.inward, self.outward = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.mix = nn.Sequential(nn.Linear(_WIDTH, 2 * _WIDTH), nn.ReLU(), nn.Linear(2 * _WIDTH, _WIDTH))
        self.by_distance = nn.Embedding(2 * _AGES + 1, _HEADS)
        with torch.no_grad():  # It starts by preferring near messages, each head to another degree.
            slopes = 2.0 ** -torch.arange(0, 2 * _HEADS, 2)
            self.by_distance.weight.copy_(-torch.arange(-_AGES, _AGES + 1).abs()[:, None] * slopes)

    def forward(self, turns: Tensor, distances: Tensor, padding: Tensor) -> Tensor:
        parts = self.inward(self.before(turns)).reshape(turns.shape[0], -1, 3, _HEADS, _WIDTH // _HEADS)
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind(0)
        scores = query @ key.transpose(2, 3) * (_WIDTH // _HEADS) ** -0.5
        scores = scores + self.by_distance(distances).permute(2, 0, 1) + padding[:, None, None]
        turns = turns + self.outward((scores.softmax(-1) @ value).transpose(1, 2).reshape(turns.shape))
        mixed: Tensor = turns + self.mix(self.between(turns))
        return mixed


class Tagger(nn.Module):
    """From the vectors of a conversation to its answer's form, and to a choice, span or mention for each field.

    Forms are numbered through all signatures. Each signature has one more, first, for answers that it can't build.
    """

    def __init__(self, width: int, features: int, signatures: Sequence[Sequence[Form]], max_span: int) -> None:
        super().__init__()
        forms = [form for own in signatures for form in (None, *own)]
        fields = [field for form in forms if form for field in form.fields]
        self.max_span = max_span
        self._describe(signatures, forms)
        self.read = nn.Linear(width, _WIDTH)
        self.features = nn.Embedding(features + 1, _WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDTH) for _ in range(len(_DILATIONS) + 1))
        self.convolutions = nn.ModuleList(nn.Linear(3 * _WIDTH, _WIDTH) for _ in _DILATIONS)
        self.summarise, self.last_norm = nn.Linear(2 * _WIDTH, _WIDTH), nn.LayerNorm(_WIDTH)
        self.ages, self.signatures = nn.Embedding(_AGES, _WIDTH), nn.Embedding(len(signatures), _WIDTH)
        self.attention = nn.ModuleList(_Attention() for _ in range(2))
        self.to_form = nn.Linear(_WIDTH + width, len(forms))
        self.of_word, self.of_turn = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH)
        self.of_form = nn.Embedding(len(forms), 2 * _WIDTH)
        self.scorers = nn.Parameter(torch.empty(len(fields) + 1, 4 + MAX_MEANINGS, 2 * _WIDTH + width))
        self.of_field = nn.Embedding(len(fields) + 1, 2 * _WIDTH)
        self.of_found, self.of_state = nn.Linear(2 * _WIDTH, 2 * _WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH)
        self.to_choice = nn.Linear(2 * _WIDTH, sum(len(field.allowed) for field in fields) + 1)
        for table in (self.features, self.ages, self.signatures, self.of_form, self.of_field):
            nn.init.normal_(table.weight, std=0.1)
        nn.init.normal_(self.scorers, std=0.005)

    def _describe(self, signatures: Sequence[Sequence[Form]], forms: Sequence[Form | None]) -> None:
        """Field 0 and choice 0 pad the tables."""
        fields = [field for form in forms if form for field in form.fields]
        owners = [place for place, own in enumerate(signatures) for _ in range(len(own) + 1)]
        fields_of = torch.zeros(len(forms), max(len(form.fields) for form in forms if form) or 1, dtype=torch.long)
        choices_of = torch.zeros(len(fields) + 1, max([len(f.allowed) for f in fields] or [FIRST_VALUE])).long()
        first = 1
        for row, form in zip(fields_of, forms, strict=True):
            count = len(form.fields) if form else 0
            row[:count] = torch.arange(first, first + count)
            first += count
        first = 1
        for row, field in zip(choices_of[1:], fields, strict=True):
            count = len(field.allowed)
            row[:count] = torch.arange(first, first + count) * torch.tensor(field.allowed)
            first += count
        self.owners: Tensor = nn.Buffer(torch.tensor(owners))
        self.fields_of: Tensor = nn.Buffer(fields_of)
        self.choices_of: Tensor = nn.Buffer(choices_of)
        self.copies: Tensor = nn.Buffer(torch.tensor([False, *(field.copies for field in fields)]))
        self.kinds: Tensor = nn.Buffer(torch.tensor([0, *(field.kind for field in fields)]))

    def forward(
        self,
        vectors: Tensor,
        features: Tensor,
        owners: Tensor,
        layout: Tensor,
        starts: Tensor,
        turns: Tensor,
        positions: Tensor,
        ages: Tensor,
        signatures: Tensor,
        forms: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities of each request's forms, and of each field of its likeliest form or of the one given.

        A field's are for its choices, then for each width and position of a span, and then for each meaning and
        position of a mention. `batches.arrays_of` makes the arguments.
        """
        vectors = functional.layer_norm(vectors, (self.read.in_features,))
        words = self._words(vectors, features, owners)
        # The vectors also reach the scores directly. Through the layers alone, fine-tuning needs far more steps.
        vectors = vectors * 0.5
        messages = self._messages(words, owners, starts, turns, signatures)
        foreign = self.owners[None] != signatures[:, None]
        latest = torch.cat([messages[:, 0] * 0.5, vectors[starts[turns[:, 0]]]], 1)
        by_form = self.to_form(latest).masked_fill(foreign, _NEVER).log_softmax(-1)
        forms = by_form.argmax(-1) if forms is None else forms
        messages = messages[: positions.shape[0]]
        context = self.of_turn(messages) + self.of_form(forms)[:, None]
        rows = torch.arange(ages.shape[0], device=ages.device)[:, None] * messages.shape[1] + ages.clamp(min=0)
        seen = functional.embedding(positions, self.of_word(words)) + functional.embedding(rows, context.flatten(0, 1))
        layout = layout[positions] * (ages >= 0)[..., None]
        seen = torch.cat([seen.relu(), functional.embedding(positions, vectors)], 2)
        return by_form, self._fields(seen, messages[:, 0], self.fields_of[forms], layout, ages < 0)

    def _words(self, vectors: Tensor, features: Tensor, owners: Tensor) -> Tensor:
        words = self._dropped(self.read(vectors))
        words = words + self.features(features).sum(1)
        for step, norm, convolution in zip(_DILATIONS, self.norms, self.convolutions, strict=False):
            here = norm(words)
            padded, whose = functional.pad(here, (0, 0, step, step)), functional.pad(owners, (step, step), value=-1)
            left = padded[: -2 * step] * (whose[: -2 * step] == owners)[:, None]
            right = padded[2 * step :] * (whose[2 * step :] == owners)[:, None]
            words = words + self._dropped(convolution(torch.cat([left, here, right], 1)).relu())
        normed: Tensor = self.norms[-1](words)
        return normed

    def _messages(self, words: Tensor, owners: Tensor, starts: Tensor, turns: Tensor, signatures: Tensor) -> Tensor:
        """Newest first."""
        members = (owners[None] == torch.arange(starts.shape[0], device=words.device)[:, None]).float()
        means = members @ words / members.sum(1, keepdim=True)
        summaries = self.summarise(torch.cat([means, words[starts]], 1))
        age = torch.arange(turns.shape[1], device=words.device)
        messages = functional.embedding(turns.clamp(min=0), self._dropped(summaries))
        messages = messages + self.ages(age.clamp(max=_AGES - 1)) + self.signatures(signatures)[:, None]
        distances = (age[None] - age[:, None]).clamp(-_AGES, _AGES) + _AGES
        for layer in self.attention:
            messages = layer(messages, distances, (turns < 0) * _NEVER)
        normed: Tensor = self.last_norm(messages)
        return normed

    def _fields(self, seen: Tensor, state: Tensor, fields: Tensor, layout: Tensor, padding: Tensor) -> Tensor:
        scorers = functional.embedding(fields, self.scorers.flatten(1)).reshape(
            seen.shape[0], -1, self.scorers.shape[2]
        )
        scores = (scorers @ seen.transpose(1, 2)).reshape(seen.shape[0], fields.shape[1], 4 + MAX_MEANINGS, -1)
        looks, first, last, inside = scores[:, :, :4].unbind(2)

        found = looks.masked_fill(padding[:, None], _NEVER).softmax(-1) @ seen[..., : 2 * _WIDTH]
        asked = (self.of_found(found) + self.of_state(state)[:, None] + self.of_field(fields)).relu()
        own = self.choices_of[fields]
        choices = self.to_choice(self._dropped(asked)).gather(2, own).masked_fill(own == 0, _NEVER)

        running = inside.cumsum(-1)
        closing = functional.pad((last + running).masked_fill(layout[:, None, :, 1] == 0, _NEVER), (0, self.max_span))
        ends = torch.stack([closing[..., width : width - self.max_span] for width in range(self.max_span)], 2)
        too_wide = torch.arange(self.max_span, device=seen.device)[:, None] >= layout[:, None, None, :, 0]
        spans = (ends + (first - running + inside)[:, :, None]).masked_fill(
            too_wide | ~self.copies[fields][..., None, None], _NEVER
        )

        kinds = self.kinds[fields][..., None].expand(-1, -1, seen.shape[1])
        sizes = layout[..., 2:].transpose(1, 2).gather(1, kinds)
        unmeant = torch.arange(MAX_MEANINGS, device=seen.device)[:, None] >= sizes[:, :, None]
        meanings = scores[:, :, 4:].masked_fill(unmeant, _NEVER)
        return torch.cat([choices, spans.flatten(2), meanings.flatten(2)], 2).log_softmax(-1)

    def _dropped(self, values: Tensor) -> Tensor:
        # On a CPU, this is several times faster than torch's dropout.
        return values * (torch.rand_like(values) > _DROPOUT) / (1 - _DROPOUT) if self.training else values

    def export(self, example: Mapping[str, Tensor], path: Path) -> None:
        flat = {name: {0: "positions"} for name in ("vectors", "features", "owners", "layout")}
        axes = flat | {name: {0: "requests", 1: "length"} for name in ("positions", "ages")}
        axes |= {"starts": {0: "passages"}, "turns": {0: "requests", 1: "messages"}, "signatures": {0: "requests"}}
        axes |= {"forms": {0: "requests"}, "fields": {0: "requests", 2: "sources"}}
        _export(self, example, ["forms", "fields"], axes, path)


def _export(
    model: nn.Module, inputs: Mapping[str, Tensor], outputs: list[str], axes: Any, path: Path, width: int = 0
) -> None:
    graph: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The newer exporter takes five times as long.
        torch.onnx.export(
            model.cpu().eval(),
            tuple(inputs.values()),
            graph,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    loaded = onnx.load_from_string(graph.getvalue())
    if width:
        loaded.graph.output[0].type.tensor_type.shape.dim[-1].dim_value = width
    save_model(loaded, path)
