"""Finds the caption in an instruction-tuning record, as LLaVA and VRSBench store them."""

import re
from typing import Any

from rsic_jax.data.tables import Row

CONVERSATION_FIELDS = ("conversations", "messages")
PROMPT_ROLES = ("human", "user")
ANSWER_ROLES = ("gpt", "assistant")

# A task tag other than [caption], a yes/no or counting question, or a request for a short answer.
_OTHER_TASK_PROMPT = re.compile(
    r"^\[(?!caption\])\w+\]|^(?:is|are|does|how many)\b|\b(?:single|one) word\b", re.IGNORECASE
)


def is_other_task(row: Row) -> bool:
    """Whether `row` is a text-only conversation, or asks for something other than a caption."""
    if "question" in row and "groundtruth" in row:  # VRSBench's evaluation files
        return row.get("type", "caption") != "caption"
    prompt = get_first_turn(row, PROMPT_ROLES)
    if prompt is None:
        return False
    is_text_only = row.keys() <= {"id", "model", *CONVERSATION_FIELDS} and "<image>" not in prompt
    return is_text_only or bool(_OTHER_TASK_PROMPT.search(prompt.replace("<image>", "").strip()))


def get_first_turn(row: Row, roles: tuple[str, ...]) -> str | None:
    """Returns the text of the first turn by one of `roles`, or None if `row` has no such turn."""
    turns: Any = next((row[name] for name in CONVERSATION_FIELDS if name in row), None)
    for turn in turns if isinstance(turns, list) else []:
        match turn:
            case {"from": role, "value": str(text)} | {"role": role, "content": str(text)}:
                if role in roles:
                    return text
    return None
