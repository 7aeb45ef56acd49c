"""Tokenization of many texts at once, so that the Python work grows with the vocabulary and not with the text."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MIN_VECTORIZED_TEXTS = 300  # Fewer texts share too few words to offset the overhead of Arrow.
# Lowercases ASCII, and maps what `\w` does not match to a space. The bytes of other characters are left to `tokenize`.
_ASCII_FOLDING = re.sub(rb"[^\w\x80-\xff]", b" ", bytes(range(256))).lower()


def encode_words(
    texts: Collection[str], tokenize: Callable[[str], list[str]], encode_word: Callable[[str], int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the text index and the `encode_word` result of each word in `texts`, in the order of occurrence.

    `tokenize` must return the casefolded `\\w+` matches of ASCII text. The texts are split at ASCII spaces and
    punctuation, so that it is called only for the distinct fragments that have other characters.
    """
    if len(texts) < _MIN_VECTORIZED_TEXTS:
        words: list[Sequence[str]] = [tokenize(text) for text in texts]
        return np.repeat(np.arange(len(texts)), [*map(len, words)]), _encode_word_lists(words, encode_word)
    encoded_texts = [text.encode(errors="replace").translate(_ASCII_FOLDING) for text in texts]
    fragments_by_text = pc.ascii_split_whitespace(pa.array(encoded_texts, pa.large_binary()).view(pa.large_string()))
    fragments = fragments_by_text.values.dictionary_encode()
    words = [(text,) if text and text.isascii() else tokenize(text) for text in fragments.dictionary.to_pylist()]
    codes = _encode_word_lists(words, encode_word)
    offsets, fragment_indices = np.cumsum([0, *map(len, words)]), np.asarray(fragments.indices)
    word_counts = np.diff(offsets).take(fragment_indices)  # of each occurrence of a fragment
    shifts = offsets[1:].take(fragment_indices) - word_counts.cumsum()  # from an output index to an index into `codes`
    text_indices = np.repeat(np.arange(len(encoded_texts)), np.diff(np.asarray(fragments_by_text.offsets)))
    return text_indices.repeat(word_counts), codes.take(np.arange(word_counts.sum()) + shifts.repeat(word_counts))


def _encode_word_lists(words: Iterable[Iterable[str]], encode_word: Callable[[str], int]) -> np.ndarray:
    return np.fromiter(map(encode_word, chain.from_iterable(words)), np.int64)


def sort_distinct(keys: np.ndarray) -> np.ndarray:
    """Return the distinct integer `keys` in ascending order. `np.unique` hashes them, which is slower."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=keys[:1] + 1) != 0]
