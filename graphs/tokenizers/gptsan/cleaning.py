"""`do_clean_text`: URLs, e-mail addresses, phone numbers, dates, prices and box drawings become one token each.

Addresses, dates and prices open with a part of any length, which a single regular expression would rescan from
every position. Each is found by the part that must be there, and the opening is read once.
"""

import re
import string
from collections.abc import Iterator
from functools import lru_cache

_URL = re.compile(r"(?:https?|ftp)://[!#-;=?-Z_a-z~]+")
_DOMAIN = re.compile(r"@[\w-]+(?:\.[A-Za-z]+)*", re.ASCII)
_MAILBOX_CHARS = string.ascii_letters + string.digits + "._+"
_PHONE = re.compile(r"\(?[0-9]{2,4}[()-]?[0-9]{2,4}[)-]?[0-9]{3,4}")
_BOXES = re.compile(r"(?:[\u2500-\u259f]|<BLOCK>)+")

_MONTH = r"(?:0?[1-9]|1[0-2])"
_TIME_AND_WEEKDAY = r"(?:[\d:㈪-㈰]|\([月火水木金土日]\))*"
_MONTH_MARK = re.compile(rf"{_MONTH}[-/月]")
_FROM_MONTH = re.compile(rf"{_MONTH_MARK.pattern}(?:0?[1-9]日?)*{_TIME_AND_WEEKDAY}")
_YEARS_OR_MONTH = re.compile(rf"(?:[12]\d{{3}}[-/年])+|(?={_MONTH_MARK.pattern})")
_ERA_DATE = re.compile(
    rf"(?:明治|大正|昭和|平成|令和|[㍻-㍾㋿])\d\d?年{_MONTH}月(?:0?[1-9]|[12][0-9]|3[01])日{_TIME_AND_WEEKDAY}"
)

_CURRENCY = re.compile(r"(?:千?万?(?:円|ドル|ユーロ))+(?:\(税[込抜]\)|\+tax)*")
_MAGNITUDES = "千万億"
# An automaton that reads numerals backwards. A numeral is 0, or digits led by 1-9, with or without commas every
# three; numerals may touch. "edge" lies between two, "groupN" is N digits into a group of three, and "headN" is
# N digits into what precedes a comma.
_AFTER_DIGIT = {
    "edge": ("plain", "group1"),
    "plain": ("plain",),
    "group1": ("group2",),
    "group2": ("group3",),
    "head0": ("head1", "group1"),
    "head1": ("head2",),
}
_BEFORE_LEADING_DIGIT = frozenset({"edge", "plain", "head0", "head1", "head2"})
_EDGE = frozenset({"edge"})


def clean_text(text: str) -> str:
    """The order matters: each step sees the markers of those before it."""
    text = _URL.sub("<URL>", text)
    *before, rest = _DOMAIN.split(text)
    text = "<EMAIL>".join([*(part.rstrip(_MAILBOX_CHARS) for part in before), rest])
    text = _PHONE.sub("<TEL>", text)
    text = _ERA_DATE.sub("<DATE>", "<DATE>".join(_between_dates(text)))
    *before, rest = _CURRENCY.split(text)
    text = "<PRICE>".join([*map(_strip_amount, before), rest])
    return _BOXES.sub("<BLOCK>", text)


def _between_dates(text: str) -> Iterator[str]:
    """The text around dates, which are any number of years, then a month and what follows it."""
    kept = 0
    position = 0
    while years := _YEARS_OR_MONTH.search(text, position):
        if date := _FROM_MONTH.match(text, years.end()):
            yield text[kept : years.start()]
            kept = position = date.end()
            continue
        # No month follows these years, but the last digits of one may read as a month: the "1/" of "2021/".
        position = years.start()
        while (month := _MONTH_MARK.search(text, position, years.end())) and (
            date := _FROM_MONTH.match(text, month.start())
        ):
            yield text[kept : date.start()]
            kept = position = date.end()
        position = max(position, years.end())
    yield text[kept:]


def _strip_amount(text: str) -> str:
    """`text` without the longest amount at its end: numerals, between magnitudes that never grow."""
    start = len(text)
    states = _EDGE
    magnitude = 0
    for index in range(len(text) - 1, -1, -1):
        char = text[index]
        if "edge" in states and char in _MAGNITUDES[magnitude:]:
            states, magnitude = _EDGE, _MAGNITUDES.index(char)
        elif not (states := _step_back(states, char)):
            break
        if "edge" in states:
            start = index
    return text[:start]


@lru_cache(maxsize=4096)
def _step_back(states: frozenset[str], char: str) -> frozenset[str]:
    if char == "," and "group3" in states:
        return frozenset({"head0"})
    if not char.isdecimal():
        return frozenset()
    following = frozenset(after for state in states for after in _AFTER_DIGIT.get(state, ()))
    leads = "edge" in states if char == "0" else char.isascii() and not states.isdisjoint(_BEFORE_LEADING_DIGIT)
    return following | _EDGE if leads else following
