"""Models as skl2onnx exports them."""

import pickle

import numpy as np
import pytest
import skl2onnx
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn import compose, ensemble, feature_extraction, impute, linear_model, preprocessing, svm, tree
from sklearn.pipeline import make_pipeline

import ferrule
from small_models import assert_matches_onnx_runtime
from support import CUDA, assert_close, cli, kernel_kinds, normal

X = normal(120, 5)
TRUTH = X[:, 0] + X[:, 1] * X[:, 2]
TARGETS = {
    "two": (TRUTH > 0).astype(np.int64) * 4 + 3,
    "names": np.array(["low", "über", "high"])[np.digitize(TRUTH, [-0.5, 0.5])],
    "real": TRUTH,
    "reals": np.stack([TRUTH, X[:, 3]], 1),
}
# Full groups of rows and some that are left over, and one row.
RUNS = [{"X": normal(rows, 5, seed=rows)} for rows in (43, 1)]
FEW = {"n_estimators": 11, "random_state": 0}


def exported(estimator, target, x=X, **settings):
    return skl2onnx.to_onnx(estimator.fit(x, TARGETS[target]), x[:1], **settings)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (ensemble.RandomForestClassifier(**FEW), "two"),
        (ensemble.RandomForestClassifier(**FEW), "names"),
        (ensemble.ExtraTreesRegressor(**FEW), "reals"),
        (ensemble.GradientBoostingClassifier(**FEW), "two"),
        (ensemble.GradientBoostingClassifier(**FEW), "names"),
        (ensemble.GradientBoostingRegressor(**FEW), "real"),
        (linear_model.LogisticRegression(), "names"),
        (make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()), "reals"),
        (make_pipeline(preprocessing.Normalizer(), preprocessing.Binarizer(), linear_model.Ridge()), "real"),
        (svm.LinearSVC(), "two"),
        (svm.SVC(probability=True, random_state=0), "names"),
        (svm.SVC(kernel="poly"), "two"),
        (svm.NuSVR(kernel="sigmoid"), "real"),
        (svm.OneClassSVM(), "real"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_an_export_matches_onnx_runtime(estimator, target, device):
    assert_matches_onnx_runtime(exported(estimator, target), *RUNS, tolerance=1e-4, device=device)


def test_a_forest_predicts_as_scikit_learn_does():
    forest = ensemble.RandomForestClassifier(**FEW)
    source = exported(forest, "names")
    model = ferrule.compile(source)
    assert [info.onnx_type for info in model.manifest.outputs] == ["tensor(string)", "seq(map(string,tensor(float)))"]
    x = normal(3000, 5, seed=1)
    labels, chances = model(x).values()
    np.testing.assert_allclose([list(row.values()) for row in chances], forest.predict_proba(x), atol=1e-6)
    is_clear = np.diff(np.sort(forest.predict_proba(x))[:, -2:]).ravel() > 1e-3
    assert labels[is_clear].tolist() == forest.predict(x)[is_clear].tolist()
    assert model(x[:0])["output_probability"] == []
    assert kernel_kinds(source).count("forest") == 1
    # The interpreter takes the form that a GPU does.
    assert ferrule.verify(source, RUNS[0])


def test_a_forest_compiles_for_a_gpu():
    model = ferrule.compile(exported(ensemble.GradientBoostingClassifier(**FEW), "names"), **CUDA)
    assert "forest" not in {kernel.kind for kernel in model.report.kernels}


def test_doubles_and_missing_values():
    x = np.where(normal(120, 5, seed=7) > 1, np.nan, X)
    assert_matches_onnx_runtime(exported(tree.DecisionTreeRegressor(random_state=0), "real", x), {"X": x[::-1].copy()})
    filled = make_pipeline(impute.SimpleImputer(), linear_model.LinearRegression())
    assert_matches_onnx_runtime(exported(filled, "real", x), {"X": x})
    wide = X.astype(np.float64)
    # ONNX Runtime refuses this export, since it declares doubles where its op gives floats.
    forest = ensemble.RandomForestRegressor(**FEW)
    (y,) = ferrule.compile(exported(forest, "real", wide))(wide).values()
    np.testing.assert_allclose(y.ravel(), forest.predict(wide), rtol=1e-6)


def test_columns_of_strings_and_integers():
    table = np.stack([TARGETS["names"], TARGETS["two"], X[:, 0]], 1, dtype=object)
    encoders = [
        ("hot", preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]),
        ("ordinal", preprocessing.OrdinalEncoder(), [1]),
        ("scaled", preprocessing.MinMaxScaler(), [2]),
    ]
    pipeline = make_pipeline(compose.ColumnTransformer(encoders), tree.DecisionTreeClassifier(random_state=0))
    types = {"word": StringTensorType, "count": Int64TensorType, "size": FloatTensorType}
    declared = [(name, kind([None, 1])) for name, kind in types.items()]
    source = skl2onnx.to_onnx(pipeline.fit(table, TARGETS["names"]), initial_types=declared)
    words = np.array([["über"], ["never seen"], ["low"], [""]], object)
    assert_matches_onnx_runtime(source, {"word": words, "count": np.int64([[3], [7], [7], [3]]), "size": X[:4, :1]})


def test_a_dictionary_as_the_input():
    rows = [{"a": 1.0, "b": 2.0}, {"b": 3.0, "c": 1.0}, {"a": 4.0}]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(sparse=False), linear_model.Ridge())
    kind = skl2onnx.common.data_types.DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    source = skl2onnx.to_onnx(pipeline.fit(rows, [1, 2, 3]), initial_types=[("row", kind)])
    model = assert_matches_onnx_runtime(source, {"row": {"c": 2.0, "other": 9.0, "a": -1.0}}, {"row": {"b": 1.0}})
    assert model.manifest.inputs[0].onnx_type == "map(string,tensor(float))"


def test_labels_and_maps_survive_saving(tmp_path):
    model = ferrule.compile(exported(ensemble.RandomForestClassifier(**FEW), "names"))
    model.save(tmp_path / "forest.so")
    for copy in (ferrule.load(tmp_path / "forest.so"), pickle.loads(pickle.dumps(model)), model.session()):
        assert copy.manifest == model.manifest
        assert_close(copy.run(RUNS[0]), model.run(RUNS[0]), 0)
    assert 'the codes of ["high","low","über"]' in cli("run", tmp_path / "forest.so").stdout
