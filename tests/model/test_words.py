import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.model.derived.strings import Vocabulary
from pipeline.model.features import Topics, tokenize_words
from pipeline.model.words import encode_words

ALPHABET = "abAB1_ ,'\t\x00\x1féİßẞ’\u00a0\u0301近学校"
TEXTS = st.lists(st.text(ALPHABET, max_size=12), max_size=6)


@given(st.lists(st.text(ALPHABET + "\ud800", max_size=12) | st.text(), max_size=6), st.sampled_from([1, 300]))
def test_encode_words_equals_tokenizing_each_text(texts, repeats):
    texts = texts * repeats

    def tokenize(text):
        return re.findall(r"\w+", text.casefold())

    text_indices, codes = encode_words(texts, tokenize, hash)
    expected = [(index, hash(word)) for index, text in enumerate(texts) for word in tokenize(text)]
    assert list(zip(text_indices, codes, strict=True)) == expected


@given(TEXTS, st.booleans(), st.sampled_from([0, 300]))
def test_topics_equal_normalized_sum_of_distinct_known_words(texts, has_bigrams, filler_count):
    words = tokenize_words(" ".join(texts[::2]), has_bigrams)
    texts = [*texts, *(f"a {index}" for index in range(filler_count))]
    vectors = np.random.default_rng(0).normal(size=(len(words), 3)).astype(np.float32)
    expected = []
    for text in [*texts, ""]:
        indices = [words.index(word) for word in tokenize_words(text, has_bigrams) if word in words]
        expected.append([np.log1p(len(text)), *vectors[indices].sum(axis=0, dtype=float) / max(len(indices), 1) ** 0.5])
    encoded = Topics(words=words, vectors=vectors, has_bigrams=has_bigrams).encode(np.array([*texts, None], object))
    np.testing.assert_allclose(encoded.T, expected, atol=1e-12)


HASHES = st.integers(0, 9) | st.integers(0, 2**32 - 1) | st.integers(2**32 - 9, 2**32 - 1)


@given(st.sets(HASHES, min_size=1), st.lists(HASHES))
def test_tf_idf_has_one_entry_for_each_known_hash(known, queries):
    hashes, queries = np.array(sorted(known), np.uint32), np.array([*queries, *known], np.uint32)
    vocabulary = Vocabulary(column="text", characters=False, hashes=hashes, idf=np.ones(len(hashes)))
    _, column_indices, _ = vocabulary.compute_tf_idf(np.arange(len(queries)), queries)
    assert hashes[column_indices].tolist() == [query for query in queries.tolist() if query in known]
