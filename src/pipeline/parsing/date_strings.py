"""Normalization of date strings, so that pandas parses each unambiguously and independently of the current date."""

import re
from collections.abc import Iterable, Mapping
from functools import cache

lazy from babel import Locale  # Only in training: a model keeps the names that it needs.

from pipeline.parsing.numbers import AmbiguousError

ENGLISH_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_LANGUAGES = "de fr es it pt nl sv da nb fi pl cs sk hr ro ru uk el tr id"
_YEAR = r"(?:1[6-9]|2[01])\d\d"
_YEAR_FIRST = rf"{_YEAR}(?:[-/.] ?\d\d?[-/.] ?\d\d?|[-/]\d\d$|-?Q[1-4]$| ?[年년] ?\d\d? ?[月월])"
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b(.*)")
_MONTH_AND_YEAR = r"(\d\d?)[-/]((?:19|20)\d\d)$"
_DAY_AND_MONTH = (
    rf"(?:[a-z]+,? )?(?:\d\d?(?:st|nd|rd|th|\.)?(?: of |[- /])?{_MONTH},?[- /]?"
    rf"|{_MONTH}[- /]?\d\d?(?:st|nd|rd|th)?(?:, ?|[- /]))'?"
)
_UP_TO_YEAR = rf"(?:{_DAY_AND_MONTH}|{_MONTH},?[- /]?'?)"
_DATE = re.compile(
    rf"{_YEAR_FIRST}|{_YEAR_LAST.pattern}|{_MONTH_AND_YEAR}|{_UP_TO_YEAR}\d{{2,4}}(?:\b|T\d)|\d{{4}}[- ]{_MONTH}"
    rf"|{_YEAR}[01]\d[0-3]\dT\d",
    re.IGNORECASE,
)
# A version number, and a day with no year.
_NON_DATE = re.compile(rf"(\d\.\d\d?|\d\d\.\d)\.\d\d$|{_MONTH} \d\d$", re.IGNORECASE)
_SHORT_YEAR = re.compile(
    rf"({_DAY_AND_MONTH}|\d\d?[-/.] ?\d\d?[-/.] ?|{_MONTH}[-/ ]?'?(?=\d\d$))"
    r"(\d\d)(?=$|[ ,T]+(?:at |- )?\d\d?[:. ]|(?::\d\d){3})",
    re.IGNORECASE,
)
FULL_YEAR = re.compile(rf"(?<![.:\d]){_YEAR}(?!\d)|(?<=\.){_YEAR}(?= |$)")
_YEAR_AND_WEEK = re.compile(rf"({_YEAR})(?:[-/_ ]?(?P<letter>W|KW|WK) ?|[-/_])(\d\d?)", re.IGNORECASE)
# The first or last day of a year outside 1600 to 2199, or the largest date that a spreadsheet or pandas can hold.
_SENTINEL_YEAR = r"(?:0\d{3}|1[0-5]\d\d|2[2-9]\d\d|[3-9]\d{3}|10000)"
_SENTINEL_DAY = r"(?:12[-/.]3[01]|3[01][-/.]12|0?1[-/.]0?1|31[- ]?dec[a-z]*|dec[a-z]* 31,?|0?1[- ]?jan[a-z]*)"
SENTINEL = re.compile(
    rf"(?:(?:{_SENTINEL_YEAR}[-/.]{_SENTINEL_DAY}|{_SENTINEL_DAY}[-/. ]?(?<!\d){_SENTINEL_YEAR}"
    r"|9999[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]9999|2262-04-11|1677-09-21)(?:[ T].*)?"
    r"|[29]9991231(?:000000|235959)?|99999999|2958465(?:\.\d+)?)",
    re.IGNORECASE,
)
_QUARTER = re.compile(r"(\d{4})-?Q([1-4])", re.IGNORECASE)
_ANY_MONTH = re.compile(
    r"(?:[^\W\d][^\s\d]* (?=\d))?(?:(?P<day>\d\d?)(?:er|º|\.)?[- /]*(?:de )?)?(?P<month>[^\W\d]+)\.?[- /]*(?:de )?"
    r"(?P<year>\d{4}|(?(day)\d\d|(?!)))\b(?: ?[гр]\.| r\.)?(?P<time>(?:,? \d\d?:\d\d.*)?)"
)
_OFFSET = re.compile(
    r"(.*\d[:.T]\d\d[\d.,:]*(?: ?[AP]M)?) ?(?:Z|(?:GMT|UTC)?([-+])(\d\d?):?(\d\d)?|GMT|UTC)( \d{4})?", re.I
)
_OFFSET_SIGN = re.compile(r"[+ZzUuGg]|[:T].*-")  # A cheap pre-filter, which most dates do not match.
END_OF_DAY = re.compile(r"(?<=[ T])24(?=:00(?::00(?:\.0+)?)?$)")
# Formats that pandas would reject or parse incorrectly.
_SUBSTITUTIONS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (rf"^{_MONTH_AND_YEAR}", r"\2-\1"),
        (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월]$", r"\1-\2"),
        (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일] ?(?:\(.\))?", r"\1-\2-\3 "),
        (r"(\d\d?)[時时](\d\d?)分$", r"\1:\2"),
        (r"(?<=\d{4}):(?=\d\d:)", " "),
        (r"(?<=\d )(\d\d)\.(\d\d)\.(\d\d)\b", r"\1:\2:\3"),
        (r"(?<=\d )(\d\d)\.(\d\d)$", r"\1:\2"),
        (r"(?<=[\dM]) (?!OCT|SEPT)[A-Z]{2,3}T(?=$| \d{4}$)", ""),
    )
]


def is_date_string(text: str) -> bool:
    return bool(_DATE.match(text) and not _NON_DATE.match(text))


def parse_year_week(text: str, is_week_column: bool = False) -> int | None:
    """Return 202405 for "2024-W05" and, if `is_week_column`, for "2024-05"; None for other text."""
    match = _YEAR_AND_WEEK.fullmatch(text)
    return 100 * int(match[1]) + int(match[3]) if match and (match["letter"] or is_week_column) else None


def translate_month_name(text: str, months: Mapping[str, int]) -> str:
    """Return the date `text` with an English month name, if its month name is in `months`."""
    if not (match := _ANY_MONTH.fullmatch(text)) or not (month := months.get(match["month"].casefold())):
        return text
    return f"{match['day'] or 1} {ENGLISH_MONTHS[month - 1]} {match['year']}{match['time']}"


def infer_month_names(texts: Iterable[str]) -> dict[str, int]:
    """Return the month numbers by name for the language of `texts`; empty if it is English or ambiguous."""
    words = {match["month"].casefold() for text in texts if (match := _ANY_MONTH.fullmatch(text))}
    english = {word for word in words if re.fullmatch(_MONTH, word)}
    if english == words:
        return {}
    languages = [_load_month_names(language) for language in _LANGUAGES.split()]
    max_match_count = max(len(words & names.keys()) for names in languages)
    best_languages = [names for names in languages if len(words & names.keys()) == max_match_count]
    is_consistent = all(names.get(word) == best_languages[0].get(word) for names in best_languages for word in words)
    return best_languages[0] if is_consistent and max_match_count > len(english) else {}


@cache
def _load_month_names(language: str) -> dict[str, int]:
    names = {
        name.casefold().rstrip("."): month
        for context in ("format", "stand-alone")
        for width in ("wide", "abbreviated")
        for month, name in Locale(language).months[context][width].items()
    }
    # Three-letter prefixes, as C libraries and spreadsheets abbreviate, where they are unique.
    prefixes = {(name[:3], month) for name, month in names.items()}
    unique = {prefix: month for prefix, month in sorted(prefixes) if sum(prefix == other for other, _ in prefixes) == 1}
    return unique | names | ({"mrz": 3} if language == "de" else {})


def infer_day_first_from_strings(texts: Iterable[str]) -> bool | None:
    """Return whether the dates in `texts` have the day first, or None if they do not determine the order."""
    dates = [match for text in texts if (match := _YEAR_LAST.match(text))]
    day_first, month_first = any(int(match[1]) > 12 for match in dates), any(int(match[3]) > 12 for match in dates)
    if day_first and month_first:
        raise AmbiguousError("the dates mix day-first and month-first order. Use a single date format.")
    if day_first or month_first:
        return day_first
    return True if any(match[2] == "." for match in dates) else None  # No locale uses month.day.year.


def find_two_digit_year(text: str) -> int | None:
    """Return the year of the date `text` if it has two digits, and otherwise None."""
    return int(match[2]) if (match := _SHORT_YEAR.match(text)) else None


def split_offset(text: str) -> tuple[str, int | None]:
    """Return `text` without its UTC offset, and the offset in minutes or None."""
    if not (_OFFSET_SIGN.search(text) and (match := _OFFSET.fullmatch(text))):
        return text, None
    minutes = 60 * int(match[3] or 0) + int(match[4] or 0)
    return match[1] + (match[5] or ""), -minutes if match[2] == "-" else minutes


def move_year_first(text: str, day_first: bool | None, first_year: int) -> str:
    """Return `text` with a four-digit year, which comes first if the month is numeric; "" if it has no year."""
    if match := _SHORT_YEAR.match(text):
        year = first_year + (int(match[2]) - first_year) % 100
        text = f"{match[1].rstrip(chr(39))}{year}{text[match.end() :]}"
    elif not re.search(r"\d{4}", text):
        return ""
    elif match := _QUARTER.fullmatch(text):
        return f"{match[1]}-{3 * int(match[2]) - 2:02}"
    if not (match := _YEAR_LAST.fullmatch(text)):
        return text
    first, second = int(match[1]), int(match[3])
    if first > 12 or second > 12:
        day_first = first > 12
    elif day_first is None and match[2] == ".":
        day_first = True
    elif day_first is None and first != second:
        raise AmbiguousError(f"{text!r} has an ambiguous day and month order. Set `day_first` to true or false.")
    day, month = (first, second) if day_first else (second, first)
    return f"{match[4]}-{month:02}-{day:02}{match[5]}" if month <= 12 and len(match[4]) == 4 else ""


def normalize_date_string(text: str) -> str:
    """Return the non-ISO date `text` in a format that pandas parses correctly."""
    for pattern, replacement in _SUBSTITUTIONS:
        text = pattern.sub(replacement, text)
    return text
