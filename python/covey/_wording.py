"""Puts the C library's refusals in the names that a Python caller used."""

import re

_NAMES = {
    "offsets": "offs",
    "q_offsets": "cu_q",
    "k_offsets": "cu_k",
    "used_keys": "seqused_k",
    "choices.index": "top_k_index",
    "options.scale": "scale",
    "options.softcap": "softcap",
    "group_strides.d": "out's stride between groups",
}
_AFTER_OVERLAP = r"(?:(?<=overlaps )|(?<=may overlap ))"
_ANY_NAME = re.compile(rf"(^|{_AFTER_OVERLAP})({'|'.join(map(re.escape, _NAMES))})\b")

# Where a message names a matrix: at its start, and after "overlaps".
_SUBJECT = re.compile(
    r"^(?:problem (?P<index>\d+): )?(?:the output (?P<output>\w+)|(?P<input>\w+)(?='s address))"
)
_OBJECT = re.compile(rf"{_AFTER_OVERLAP}(?P<name>[\w.]+) of problem (?P<index>\d+)")
_LISTS = {"D": "out", "q": "Q", "k": "K", "v": "V"}
_TENSORS = {"A": "a", "B": "b", "C": "out", "D": "out"}


def in_python_names(message: str, has_lists: bool) -> str:
    """The library takes a call without lists for problem 0 of a list."""

    def member(name: str, index: str | None) -> str:
        if has_lists and index is not None:
            return f"{_LISTS.get(name, name)}[{index}]"
        return _TENSORS.get(name, name)

    message = _SUBJECT.sub(lambda at: member(at["output"] or at["input"], at["index"]), message)
    message = _OBJECT.sub(lambda at: member(at["name"], at["index"]), message)
    message = _ANY_NAME.sub(lambda at: _NAMES[at[0]], message)
    return message if has_lists else message.removeprefix("problem 0: ")
