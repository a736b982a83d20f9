"""Tagged trajectories, as Chain-of-Agents writes them. Each action is one call, so no observation is an answer."""

from collections.abc import Iterator

from mera.core.chat import MalformedError, Request
from mera.core.values import Json, digest
from mera.traces.calls import Feedback, Item, Origin, tape_name_in
from mera.traces.dialects.requests import tools_of
from mera.traces.files.entry import Entry
from mera.traces.formats.conversations import calls_in
from mera.traces.formats.reader import Reader
from mera.traces.loose import as_text, first
from mera.traces.tagged import TAGGED_NODE, read_steps, turns_of, write_steps


class ChainReader(Reader):
    def recognises(self, record: Json) -> bool:
        output = record.get("output")
        is_tagged = isinstance(output, str) and output.lstrip().startswith("<") and "</observation>" in output
        return is_tagged or (isinstance(record.get("trajectory"), str) and "</" in record["trajectory"])

    def read(self, entry: Entry) -> Iterator[Item]:
        record, success = entry.value, entry.value.get("success")
        asked = (first(record, "task", "question", "instruction"), record.get("input"))
        if not (task := "\n\n".join(filter(None, map(as_text, asked)))):
            raise MalformedError("a trajectory with no `task`, `question` or `instruction`")
        if success not in (None, True, False):
            raise MalformedError(f"`success` is {as_text(success)[:30]!r}, but it must be true, false or null")
        text = as_text(first(record, "trajectory", "output"))
        system = [{"role": "system", "content": as_text(record["system"])}] if record.get("system") else []
        body: Json = {"messages": [*system, {"role": "user", "content": task}, *_messages(text)]}
        if tools := tools_of(record.get("tools")):
            body["tools"] = tools
        name = tape_name_in(record) or digest([task, text])
        for turn, call in enumerate(calls_in(Origin(entry.where, tape_name=name), Request(body))):
            call.origin.episode = {"node": TAGGED_NODE, "turn": turn}
            yield call
        if success is not None:
            yield Feedback(Origin(entry.where, tape_name=name), "success", int(success))


def _messages(text: str) -> Iterator[Json]:
    for number, ((*thoughts, action), observation) in enumerate(turns_of(read_steps(text))):
        message = action.reply.to_message(f"call_{number}")
        yield message | ({"reasoning_content": write_steps(thoughts)} if thoughts else {})
        if observation and action.tag == "tool":
            yield {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": observation.text}
        elif observation:
            yield {"role": "user", "content": observation.text}
