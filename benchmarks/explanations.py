"""Compare explanations with those of `shap`, which must be installed separately.

python benchmarks/explanations.py exact FILE TARGET        a table of about 8 columns
python benchmarks/explanations.py permutation FILE TARGET  a wide table

An error is the root mean square difference of the effects, as a fraction of the predictions' standard deviation.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import shap

from pipeline import TabularRegressor
from pipeline.data.schema import Values, take_rows
from pipeline.data.training_set import subsample
from pipeline.io.frames import to_table
from pipeline.model.explanations import compute_shapley_values

REFERENCE_ROWS = 1_000
REFERENCE_REPEATS = 48


class ExplanationCase:
    """A fitted model and rows to explain. Cells are encoded as integers, since `shap` accepts only numbers."""

    def __init__(self, file: Path, target: str, row_count: int) -> None:
        table = pd.read_csv(file).dropna(subset=[target]).sample(frac=1, random_state=0)
        x, y = table.drop(columns=target), table[target]
        self.model = TabularRegressor().fit(x[row_count:], y[row_count:]).model_
        self.rows, self.train = (self.model.read_values(to_table(rows)) for rows in (x[:row_count], x[row_count:]))
        self.background = self.model.background.values
        self.sample = take_rows(self.train, subsample(REFERENCE_ROWS, np.arange(len(x) - row_count)))
        self.prediction_std = self.model.predict_values(self.train).std()
        self.cells = {name: pd.unique(np.concatenate([self.rows[name], self.train[name]])) for name in self.rows}

    def encode_values(self, values: Values) -> np.ndarray:
        def get_codes(distinct_values: np.ndarray, cells: np.ndarray) -> np.ndarray:
            codes, _ = pd.factorize(np.concatenate([distinct_values, cells]), use_na_sentinel=False)
            return codes[len(distinct_values) :]

        encoded = np.array(
            [get_codes(distinct_values, values[name]) for name, distinct_values in self.cells.items()], float
        ).T
        assert np.allclose(self.predict_encoded(encoded), self.model.predict_values(values))
        return encoded

    def predict_encoded(self, codes: np.ndarray) -> np.ndarray:
        columns = zip(self.cells.items(), codes.astype(int).T, strict=True)
        return self.model.predict_values({name: cells[column_codes] for (name, cells), column_codes in columns})

    def build_explainer(self, explainer_class: type, background: Values) -> shap.Explainer:
        encoded = self.encode_values(background)
        return explainer_class(self.predict_encoded, shap.maskers.Independent(encoded, max_samples=len(encoded)))

    def format_error(self, effects: np.ndarray, reference: np.ndarray) -> str:
        errors = np.abs(effects - reference) / self.prediction_std
        return f"{np.square(errors).mean() ** 0.5:.2%} (largest {errors.max():.2%})"


def compare_with_exact(case: ExplanationCase) -> None:
    _, effects = case.model.explain_values(case.rows)
    for name, background in {"the model's background": case.background, "the training rows": case.sample}.items():
        explainer = case.build_explainer(shap.ExactExplainer, background)
        reference = explainer(case.encode_values(case.rows), silent=True).values
        print(f"against shap's exact values on {name}: {case.format_error(effects, reference)}")


def compare_with_permutation(case: ExplanationCase) -> None:
    """Compare both explainers, on the model's background, with a reference that has many permutations per row."""
    np.random.seed(0)
    row_count = len(next(iter(case.rows.values())))
    repeated = {name: np.tile(cells, REFERENCE_REPEATS) for name, cells in case.background.items()}
    names = list(case.rows)  # Reversed columns give the reference different permutations from ours.
    reversed_rows = {name: case.rows[name] for name in reversed(names)}
    reference = compute_shapley_values(case.model.predict_values, reversed_rows, repeated)[1][:, ::-1]
    start = time.process_time()
    _, effects = case.model.explain_values(case.rows)
    print(
        f"ours: {(time.process_time() - start) / row_count:.3f} s a row, error {case.format_error(effects, reference)}"
    )
    explainer, rows = case.build_explainer(shap.PermutationExplainer, case.background), case.encode_values(case.rows)
    explainer(rows[:1], max_evals=2 * len(names) + 1, silent=True)  # Its first call compiles code.
    for permutation_count in (1, 4, 16):
        start = time.process_time()
        shap_effects = explainer(rows, max_evals=permutation_count * (2 * len(names) + 1), silent=True).values
        seconds = (time.process_time() - start) / row_count
        error = case.format_error(shap_effects, reference)
        print(f"shap, {permutation_count} permutations: {seconds:.3f} s a row, error {error}")
    on_sample = compute_shapley_values(case.model.predict_values, case.rows, case.sample)[1]
    print(f"ours against a background of {REFERENCE_ROWS:,} training rows: {case.format_error(effects, on_sample)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", choices=["exact", "permutation"])
    parser.add_argument("file", type=Path)
    parser.add_argument("target")
    parser.add_argument("--rows", type=int, default=8)
    args = parser.parse_args()
    compare = compare_with_exact if args.against == "exact" else compare_with_permutation
    compare(ExplanationCase(args.file, args.target, args.rows))
