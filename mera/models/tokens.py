"""Chats to token ids, through the model's own chat template, with users' text kept as text."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from mera.core.errors import InputError, brief
from mera.models.protocol import Chat, Completion, Decoded, PromptTooLongError, Turn

_PLACEHOLDER = "@@mera{}@@"
_PLACEHOLDERS = re.compile(r"@@mera(\d+)@@")
# Some templates write today's date, or open a reasoning block. A prompt must be the same every day.
_TEMPLATE_VARIABLES: dict[str, Any] = {"enable_thinking": False, "strftime_now": lambda _: "1 January 2025"}


class ChatTokenizer:
    """The template only ever sees placeholders, and text is encoded by a tokenizer that has no control tokens.

    So `<|im_end|>` in a message is spelled out, and cannot end a turn.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self._full: Any = AutoTokenizer.from_pretrained(folder)
            config = AutoConfig.from_pretrained(folder).get_text_config()
            spec = json.loads(self._full.backend_tokenizer.to_str())
        except Exception as error:
            raise InputError(
                f"The student in {folder} can't be loaded: {brief(error)}. Change student.model."
            ) from error
        if not self._full.chat_template:
            raise InputError(f"The student in {folder} has no chat template. Set student.model to an instruct model.")
        self.context_tokens: int = getattr(config, "max_position_embeddings", None) or 2**31
        self._plain = Tokenizer.from_str(json.dumps(spec | {"added_tokens": [], "truncation": None, "padding": None}))
        self._control = {token["id"] for token in spec["added_tokens"] if token["special"]}
        self._control.discard(self._full.unk_token_id)
        self._longest_token = max(map(len, self._plain.get_vocab()))
        self._layouts: dict[tuple[str, ...], list[list[int]]] = {}
        self._has_system_role = self._accepts_system_role()
        self.terminator = self._find_terminator()

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._plain.encode(text, add_special_tokens=False).ids
        if self._control.isdisjoint(ids):
            return ids
        # Some vocabularies can also reach a control token as an ordinary piece. Halving the text breaks it up.
        middle = len(text) // 2
        return self.encode(text[:middle]) + self.encode(text[middle:]) if middle else []

    def decode(self, ids: list[int]) -> str:
        return str(self._full.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def count(self, text: str) -> int:
        return len(self.encode(text))

    def prompt(self, chat: Chat) -> list[int]:
        if not self._has_system_role and chat[0].role == "system":
            chat = (Turn("user", f"{chat[0].text}\n\n{chat[1].text}"), *chat[2:])
        roles = tuple(turn.role for turn in chat)
        if roles not in self._layouts:
            pieces = _PLACEHOLDERS.split(self._apply(roles, add_generation_prompt=True))
            if pieces[1::2] != [str(i) for i in range(len(roles))]:
                raise InputError("The student's chat template drops or repeats messages. Change student.model.")
            self._layouts[roles] = [self._full.encode(piece, add_special_tokens=False) for piece in pieces[::2]]
        first, *between = self._layouts[roles]
        ids = list(first)
        for turn, markup in zip(chat, between, strict=True):
            ids += self.encode(turn.text) + markup
        return ids

    def prompt_within(self, chat: Chat, limit: int) -> list[int]:
        # Encoding megabytes only to refuse them would hold up the event loop.
        is_huge = len(chat) > limit // 2 or sum(len(turn.text) for turn in chat) > limit * self._longest_token
        if is_huge or len(ids := self.prompt(chat)) > limit:
            raise PromptTooLongError
        return ids

    def completion(self, prompt: list[int], answer: Decoded) -> Completion:
        finished = answer.tokens[-1] == self.terminator
        text = self.decode(answer.tokens[:-1] if finished else answer.tokens)
        return Completion(text, answer.log_probability, finished, len(prompt), len(answer.tokens))

    def answer(self, text: str) -> list[int]:
        return [*self.encode(text), self.terminator]

    def _apply(self, roles: tuple[str, ...], *, add_generation_prompt: bool) -> str:
        messages = [{"role": role, "content": _PLACEHOLDER.format(i)} for i, role in enumerate(roles)]
        return str(
            self._full.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **_TEMPLATE_VARIABLES
            )
        )

    def _accepts_system_role(self) -> bool:
        try:
            return _PLACEHOLDER.format(0) in self._apply(("system", "user"), add_generation_prompt=True)
        except Exception:  # A template refuses a role by raising.
            return False

    def _find_terminator(self) -> int:
        """The control token that closes an assistant's turn. It is not always the end-of-text token."""
        text = self._apply(("user", "assistant"), add_generation_prompt=False)
        after = self._full.encode(text.rpartition(_PLACEHOLDER.format(1))[2], add_special_tokens=False)
        terminator = next((id for id in after if id in self._control), self._full.eos_token_id)
        if terminator is None:
            raise InputError("The student has no token that ends an answer. Change student.model.")
        return int(terminator)
