"""Classification of source and output URIs, and the redaction and resolution of their credentials.

Settings, logs and Prefect parameters hold a URI with `***` for its password, and with each `${NAME}` unexpanded.
Only `resolve_credentials` resolves them.
"""

import hashlib
import os
import re
from itertools import chain, count
from pathlib import Path
from urllib.parse import quote, unquote

lazy from fsspec import available_protocols

from pipeline.errors import InputError
from pipeline.utils.environment import find_password, redact_secrets, replace_password

FRAME_URI = "frame:"  # the source of a DataFrame that is passed to `pipeline.train`
_URL = re.compile(r"([A-Za-z][\w+.-]*)://")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_MASK = re.compile(r":\*{3}\d*@|=\*{3}\d*(?:&|$)")
# The scheme and the query's keys count as delimiters, because they are common words in error messages.
_DELIMITER = re.compile(r"^[\w+.-]+://|[?&;][\w-]+=|[:/?#@&;]")
_EXTENSIONS = re.compile(r"\.[a-z]{2,7}(?:\.(?:gz|bz2|xz|zip|zst))?$", re.IGNORECASE)
_MIN_SUBSTRING_LENGTH = 6
_SQLITE_FILE = re.compile(r"(sqlite(?:\+\w+)?:///)([^?]+)(.*)", re.IGNORECASE)
_unmasked_uris: dict[str, str] = {}  # keyed by the environment variable that passes each to a child process


def is_url(uri: str) -> bool:
    """Return whether `uri` starts with a scheme, or with `${NAME}`, a variable that holds a URL or its prefix."""
    return bool(_URL.match(uri) or _VARIABLE.match(uri))


def is_path(uri: str) -> bool:
    """Return whether `uri` is a local file, directory or glob."""
    return not is_url(uri) and not uri.lower().startswith(("uci:", "synthetic:", FRAME_URI))


def is_database(uri: str) -> bool:
    """Return whether `uri` is a SQLAlchemy URL, which is any URL whose scheme fsspec does not know."""
    return is_url(uri) and get_scheme(resolve_credentials(uri)) not in available_protocols()


def get_scheme(url: str) -> str:
    return url.partition(":")[0].lower()


def make_uri_absolute(uri: str, base_directory: Path) -> str:
    """Resolve a relative path or SQLite URL against `base_directory`, so that workers find the same file."""
    if uri.lower().startswith("file://"):
        uri = unquote(uri[len("file://") :])
    if (sqlite := _SQLITE_FILE.fullmatch(uri)) and not sqlite[2].startswith("${"):
        return f"{sqlite[1]}{make_uri_absolute(sqlite[2], base_directory)}{sqlite[3]}"
    return str((base_directory / Path(uri).expanduser()).absolute()) if is_path(uri) else uri


def redact_uri(uri: str) -> str:
    """Return `uri` with its secrets masked. This process keeps the original for `resolve_credentials`."""
    if not is_url(uri) or _get_unmasked_uri(uri) or (masked_uri := _mask_secrets(uri)) == uri:
        return uri
    # URIs that differ only in a secret may name different data, so each gets its own mask: ***, ***2, and so on.
    candidates = chain([masked_uri], (masked_uri.replace("***", f"***{index}") for index in count(2)))
    unique_uri = next(candidate for candidate in candidates if _get_unmasked_uri(candidate) in (None, uri))
    _unmasked_uris[_get_variable_name(unique_uri)] = uri
    return unique_uri


def resolve_credentials(uri: str) -> str:
    """Return `uri` with its password restored and each `${NAME}` expanded. Never log or store the result."""
    url = _get_unmasked_uri(uri) or uri
    if _MASK.search(url):
        raise InputError(
            f"The password of {format_uri(uri)} is not known to this process. "
            "Replace it with ${NAME}, and set the environment variable NAME."
        )

    def expand_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"{format_uri(uri)} needs the environment variable {match[1]}, which is not set.")
        is_password = url[match.end() :].startswith("@") or url[: match.start()].endswith("=")
        return quote(os.environ[match[1]], safe="") if is_password else os.environ[match[1]]

    expanded_url = _VARIABLE.sub(expand_variable, url)
    if not _URL.match(expanded_url):
        raise InputError(f"The variable at the start of {format_uri(uri)} must hold a URL of the form SCHEME://HOST.")
    password = find_password(expanded_url)
    # In a file's URL, `host:22/a@b.csv` is a port and a path. A database name holds no "@".
    if not password or (re.match(r"\d+[/?]", password[1]) and get_scheme(expanded_url) in available_protocols()):
        return expanded_url
    if re.search("@.*/", password[1]):
        raise InputError(f"The password of {format_uri(uri)} is ambiguous. Percent-encode each @ in it as %40.")
    return replace_password(expanded_url, quote(unquote(password[1]), safe=""))


def format_uri(uri: str) -> str:
    """Return `uri` for messages and records: secrets are masked, and each `${NAME}` stays unexpanded."""
    return _mask_secrets(uri) if is_url(uri) else uri


def redact_error(message: str, uri: str) -> str:
    """Return a library's error `message` about `uri` without the values of its variables, or its password.

    Libraries quote single components, such as the host or the user name, with or without percent-encoding.
    """
    template = _get_unmasked_uri(uri) or uri
    secrets = {os.environ.get(name, ""): f"${{{name}}}" for name in _VARIABLE.findall(template)}
    if (password := find_password(template)) and re.search("[/?#@]", password[1]):  # It may be parsed as a path.
        secrets[_VARIABLE.sub("/", password[1])] = "***"
    replacements = {
        variant.lower(): replacement
        for secret, replacement in secrets.items()
        for part in (secret, *_DELIMITER.split(secret))
        for variant in (part, unquote(part), quote(part), quote(part, safe=""), repr(part)[1:-1])
        if any(map(str.isalnum, part))
    }
    # A short value is replaced only as a whole word, since it also occurs inside unrelated words.
    patterns = [
        re.escape(text) if len(text) >= _MIN_SUBSTRING_LENGTH else rf"(?<![^\W_]){re.escape(text)}(?![^\W_])"
        for text in sorted(replacements, key=len, reverse=True)
    ]
    if patterns:
        message = re.sub(
            "|".join(patterns), lambda match: replacements.get(match[0].lower(), "***"), message, flags=re.I
        )
    return redact_secrets(message)


def redact_file_name(name: str, uri: str) -> str:
    """Return the `name` of the file at `uri`. If a variable supplies it, only its extensions are expanded."""
    if not is_from_variable(name, uri):
        return name
    last_segment = format_uri(uri).partition("?")[0].rstrip("/").rpartition("/")[2]
    extensions = match[0] if (match := _EXTENSIONS.search(name)) else ""
    return last_segment.removesuffix(extensions) + extensions


def is_from_variable(text: str, uri: str) -> bool:
    """Return whether `text`, a part of the expanded `uri`, holds any of a variable's value."""
    return bool(_VARIABLE.search(uri)) and text not in uri and text not in unquote(uri)


def get_secret_variables() -> dict[str, str]:
    """Return the environment variables with which a child process can resolve the URIs that this one redacted."""
    return dict(_unmasked_uris)


def _mask_secrets(url: str) -> str:
    return redact_secrets(replace_password(url))  # A password may hold whitespace, which ends a URI in free text.


def _get_unmasked_uri(masked_uri: str) -> str | None:
    variable = _get_variable_name(masked_uri)
    return _unmasked_uris.get(variable) or os.environ.get(variable)


def _get_variable_name(masked_uri: str) -> str:
    return f"PIPELINE_ADDRESS_{hashlib.sha256(masked_uri.encode()).hexdigest()[:16].upper()}"
