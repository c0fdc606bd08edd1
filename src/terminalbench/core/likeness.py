"""This says what may differ between two runs of the same commands, for forks and for replays.

`blurred` serves for state too, such as files. `loosely_blurred` is only for what a model was shown.
"""

import re
from collections.abc import Collection

_MARK = "<varies>"
_DAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_VARYING = (
    r"(?<!\d)\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?!\d)",
    r"(?<!\d)\d{4}[-/]\d\d[-/]\d\d(?!\d)",
    rf"(?:\b{_DAY},? )?(?:\b\d\d?[ /-]{_MONTH}[ /-]\d{{4}}|{_MONTH} +\d\d?\b)",
    r"(?<![\w.])\d+(?:\.\d+)? ?(?:[mµn]?s|[kMG]?i?B/s)\b",  # How long it took, and how fast.
    r"(?:(?<=\d:)|(?<=port ))[3-6]\d{4}\b",  # A client's port.
)
_LIKELY_VARYING = (
    rf"(?:\d+(?::|m ?))?{_MARK}",
    rf"\b{_DAY}\b",
    r"\b\d+:\d\d(?:[.,]\d+)?\b",
    r"\b(?:1[7-9]|2[0-4])\d{8}(?:\.\d+|\d{3}|\d{6}|\d{9})?\b",  # Since the epoch.
    r"\b(?:\d+m ?)?\d+(?:[.,]\d+)? ?(?:u?s|secs?|seconds?|KB/s|KiB/s|it/s)\b",
)
"""Each of these could also be a value that a program has worked out."""
_AFTER_A_TIME = r"Z|[AP]M\b|UTC\b|(?:19|20)\d\d\b"
_OF_THE_MACHINE = r"^(?:Mem:|Swap:|overlay) .*|\bup .*load average:.*|^Device: .*Inode: \d+"
"""What `free`, `df`, `uptime` and `stat` say of the machine beneath the sandbox."""
_PROGRESS_BAR = r"^(?=.*(?:\d%|/s\b)).*(?:[━█]{3}|%\|[ █-▏]|\[[#=]+>?[ .]*\]).*"

_STRICT = re.compile("|".join(_VARYING))
_ONE = "|".join(_LIKELY_VARYING)
_LOOSE = re.compile(rf"(?<!\d)(?:{_ONE})(?:(?:, |[ :T])?(?:{_ONE}|{_AFTER_A_TIME}))*")
_NO_STATE = re.compile(f"{_PROGRESS_BAR}|{_OF_THE_MACHINE}")
_JOB_NOTICE = re.compile(r"^\[\d+\] \d+$", re.MULTILINE)
_PROCESS_ROW = re.compile(
    r"\S+ +\d+ +[\d.]+ +[\d.]+ .*\d:\d\d |\s*\d+ (?:pts/\d+|\?) "
    r"|\s*\d+ \S+ +\d+ +-?\d+ .* \d+:\d\d\.\d\d "
)
_NUMBER = re.compile(r"\b\d+\b")


def blurred(text: str, pids: Collection[int] = ()) -> str:
    """The text without times, durations, clients' ports, these `pids` and those of new jobs."""
    text = _STRICT.sub(_MARK, _JOB_NOTICE.sub(_MARK, text))
    if pids:
        numbers = {str(pid) for pid in pids}
        text = _NUMBER.sub(lambda number: _MARK if number[0] in numbers else number[0], text)
    return " ".join(text.split())


def loosely_blurred(line: str) -> str:
    """Also without what is likely a time, a progress bar or the machine's load. Ids are kept."""
    return _LOOSE.sub(_MARK, _STRICT.sub(_MARK, _NO_STATE.sub("", line)))


def is_process_row(line: str) -> bool:
    """Whether it is a row of `ps` or `top`, whose figures differ at each look."""
    return _PROCESS_ROW.match(line) is not None


def was_written_over(line: str) -> bool:
    """As a progress bar is. How often depends on timing alone."""
    return "\r" in line.strip()
