"""Times scikit-learn's forests and boosted trees, as skl2onnx exports them, beside ONNX Runtime."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import numpy as np
import skl2onnx
from numpy.typing import NDArray
from sklearn import datasets, ensemble

import ferrule
from measure import Scores, Table, add_timing_arguments, clock_for, onnx_session, take_turns

FEATURES = 30
TRAINING_ROWS = 3000
# Each model with its number of classes, or 0 for a regressor.
MODELS = {
    "forest, 2 classes": (ensemble.RandomForestClassifier(100, random_state=0), 2),
    "forest, 10 classes": (ensemble.RandomForestClassifier(100, max_depth=10, random_state=0), 10),
    "forest, regression": (ensemble.RandomForestRegressor(100, max_features=0.3, random_state=0), 0),
    "boosted, 2 classes": (ensemble.GradientBoostingClassifier(max_features=0.3, random_state=0), 2),
    "boosted, 5 classes": (ensemble.GradientBoostingClassifier(max_features=0.3, random_state=0), 5),
    "boosted, regression": (
        ensemble.GradientBoostingRegressor(n_estimators=500, max_depth=6, max_features=0.3, random_state=0),
        0,
    ),
}


def data_for(classes: int, rows: int) -> tuple[NDArray[np.float32], NDArray[Any]]:
    shared = {"n_informative": FEATURES // 2, "random_state": 0}
    if classes:
        x, y = datasets.make_classification(rows, FEATURES, n_classes=classes, **shared)
    else:
        x, y = datasets.make_regression(rows, FEATURES, **shared)
    return x.astype(np.float32), y


def check(ours: list[Any], theirs: list[Any]) -> None:
    """Labels may differ only where two classes tie, since ONNX Runtime adds the trees in another order with threads."""
    scores, expected = (
        np.array([list(row.values()) for row in last] if isinstance(last, list) else last)
        for last in (ours[-1], theirs[-1])
    )
    np.testing.assert_allclose(scores, expected, atol=1e-5 * np.abs(expected).max())
    if len(ours) > 1:
        is_clear = np.diff(np.sort(expected)[:, -2:]).ravel() > 1e-5
        np.testing.assert_array_equal(ours[0][is_clear], theirs[0][is_clear])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_timing_arguments(parser, seconds=1, rounds=5)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 10_000])
    parser.add_argument("--no-zipmap", action="store_true", help="probabilities as an array, not as a list of dicts")
    arguments = parser.parse_args()
    table, scores = Table("model", "rows", "Ferrule ms", "ONNX Runtime ms", "speed-up"), Scores()
    for name, (estimator, classes) in MODELS.items():
        x, y = data_for(classes, TRAINING_ROWS + max(arguments.rows))
        estimator.fit(x[:TRAINING_ROWS], y[:TRAINING_ROWS])
        options = {"zipmap": False} if classes and arguments.no_zipmap else None
        source = skl2onnx.to_onnx(estimator, x[:1], options=options).SerializeToString()
        model, session = ferrule.compile(source, threads=arguments.threads), onnx_session(source, arguments.threads)
        for rows in arguments.rows:
            with scores.attempt(f"{name}, {rows} rows"):
                feeds = {"X": x[-rows:]}
                check(list(model.run(feeds).values()), session.run(None, feeds))
                calls = {
                    "Ferrule": functools.partial(model.run, feeds),
                    "ONNX Runtime": functools.partial(session.run, None, feeds),
                }
                times = take_turns(calls, arguments.rounds, arguments.seconds, clock=clock_for(arguments))
                cells = (f"{time:.4f}" for time in times.values())
                table.row(name, rows, *cells, scores.add(f"{name}, {rows} rows", times))
    scores.finish()


if __name__ == "__main__":
    main()
