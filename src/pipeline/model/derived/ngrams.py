"""Hashed n-grams of strings. scikit-learn's vectorizers are not used, since inference must not require it."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

from pipeline.model.words import encode_words, sort_distinct
from pipeline.parsing.strings import UNSPACED_CHARACTERS

_WORD = re.compile(r"\w+")
_WORD_OR_CHARACTER = re.compile(rf"[{UNSPACED_CHARACTERS}]|[^\W{UNSPACED_CHARACTERS}]+")
_CHARACTER_SIZES = (3, 4)
_MAX_CHARACTERS = 200  # of a string, for its character n-grams
_MAX_TEXT_LENGTH = 5_000  # characters; bounds the work for one cell
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio, which spreads a product's top bits
_HASH_BITS = np.uint64(32)


def hash_ngrams(texts: Sequence[str], characters: bool, splits_unspaced: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Return the text index and the 32-bit hash of each distinct n-gram in `texts`, sorted by both.

    The n-grams are word unigrams and bigrams, and with `characters` also character 3-grams and 4-grams. With
    `splits_unspaced`, each character of a script without spaces is a word.
    """
    truncated = [text[:_MAX_TEXT_LENGTH] for text in texts]
    pattern = _WORD_OR_CHARACTER if splits_unspaced else _WORD
    text_indices, tokens = encode_words(
        truncated, lambda fragment: pattern.findall(fragment.casefold()), lambda word: zlib.crc32(word.encode())
    )
    key_arrays = _hash_windows(tokens.astype(np.uint64), text_indices.astype(np.uint64), (1, 2))
    if characters:
        padded = [f" {text.casefold()[:_MAX_CHARACTERS]} " for text in truncated]
        code_points = np.frombuffer("".join(padded).encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
        text_indices = np.repeat(np.arange(len(padded), dtype=np.uint64), [len(text) for text in padded])
        key_arrays += _hash_windows(code_points, text_indices, _CHARACTER_SIZES)
    keys = sort_distinct(np.concatenate(key_arrays))
    return (keys >> _HASH_BITS).astype(np.intp), keys.astype(np.uint32)


def _hash_windows(tokens: np.ndarray, text_indices: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Return the keys of the n-grams of each of `sizes`: the text index in the high 32 bits, the hash in the low."""
    hashes, key_arrays = np.zeros(len(tokens), np.uint64), []
    for size in range(1, max(sizes) + 1):
        last_tokens = tokens[size - 1 :]
        hashes = (hashes[: len(last_tokens)] + last_tokens) * _MULTIPLIER
        if size in sizes:
            is_one_text = text_indices[: len(last_tokens)] == text_indices[size - 1 :]
            key_arrays.append((text_indices[: len(last_tokens)] << _HASH_BITS | hashes >> _HASH_BITS)[is_one_text])
    return key_arrays
