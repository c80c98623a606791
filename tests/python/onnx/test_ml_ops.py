"""The ops of `ai.onnx.ml`, in the forms that scikit-learn's exports do not reach."""

import numpy as np
import pytest
from onnx import numpy_helper

import ferrule
from small_models import assert_matches_onnx_runtime, floats, parse, single
from support import assert_close, normal, reference

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Thresholds and features are both drawn from these, so ties are common.
EDGES = floats([-np.inf, -1.5, -1e-45, -0.0, 0.0, 1e-45, 1, np.nextafter(np.float32(1), 2), np.inf, np.nan])
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.5, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
    "n_targets": 1,
}


def ml(op, *operands, version=3, **settings):
    model, feeds = single(f"ai.onnx.ml::{op}", *operands, **settings)
    next(each for each in model.opset_import if each.domain).version = version
    return model, feeds


def random_trees(trees, targets, per_leaf, prefix="target"):
    """Complete trees of three levels, whose leaves each serve `per_leaf` neighbouring targets."""
    random = np.random.default_rng(0)
    branches, count = 7, 15
    ids = np.tile(np.arange(count), trees)
    leaves = [(t, i, k) for t in range(trees) for i in range(branches, count) for k in range(per_leaf)]
    return {
        "nodes_treeids": np.repeat(np.arange(trees), count).tolist(),
        "nodes_nodeids": ids.tolist(),
        "nodes_featureids": random.integers(0, 3, ids.size).tolist(),
        "nodes_modes": [random.choice(MODES) if i < branches else "LEAF" for i in ids],
        "nodes_values": random.choice(EDGES, ids.size).tolist(),
        "nodes_missing_value_tracks_true": random.integers(0, 2, ids.size).tolist(),
        "nodes_truenodeids": np.where(ids < branches, 2 * ids + 1, 0).tolist(),
        "nodes_falsenodeids": np.where(ids < branches, 2 * ids + 2, 0).tolist(),
        f"{prefix}_treeids": [t for t, _, _ in leaves],
        f"{prefix}_nodeids": [i for _, i, _ in leaves],
        f"{prefix}_ids": [t % (targets - per_leaf + 1) + k for t, _, k in leaves],
        f"{prefix}_weights": random.standard_normal(len(leaves)).tolist(),
    }


def edge_rows(dtype=np.float32):
    return np.random.default_rng(1).choice(EDGES, (203, 4)).astype(dtype)


@pytest.mark.parametrize(
    ("aggregate", "targets", "per_leaf", "dtype"),
    [
        ("SUM", 1, 1, np.float32),
        ("SUM", 21, 19, np.float64),
        ("AVERAGE", 4, 2, np.float32),
        ("MIN", 19, 1, np.float32),
        ("MAX", 2, 2, np.float32),
    ],
)
def test_every_kind_of_split_on_special_values(aggregate, targets, per_leaf, dtype, device):
    settings = {"n_targets": targets, "aggregate_function": aggregate, "base_values": normal(targets).tolist()}
    model, feeds = ml("TreeEnsembleRegressor", edge_rows(dtype), **random_trees(19, targets, per_leaf), **settings)
    assert_matches_onnx_runtime(model, feeds, device=device)
    assert_close(ferrule._interpret(model, feeds), reference(model, feeds))


@pytest.mark.parametrize("transform", ["SOFTMAX", "SOFTMAX_ZERO", "LOGISTIC"])
def test_transforms_of_scores(transform, device):
    trees = random_trees(4, 3, 1, "class") | {"classlabels_int64s": [7, 2, 5], "post_transform": transform}
    assert_matches_onnx_runtime(*ml("TreeEnsembleClassifier", edge_rows(), outputs=2, **trees), device=device)


def test_a_very_deep_tree(device):
    depth = 300
    chain = {
        "nodes_splits": numpy_helper.from_array(np.arange(depth, dtype=np.float32)),
        "nodes_modes": numpy_helper.from_array(np.zeros(depth, np.uint8)),
        "nodes_featureids": [0] * depth,
        "nodes_trueleafs": [1] * depth,
        "nodes_truenodeids": list(range(depth)),
        "nodes_falseleafs": [0] * (depth - 1) + [1],
        "nodes_falsenodeids": list(range(1, depth + 1)),
        "leaf_targetids": [0] * (depth + 1),
        "leaf_weights": numpy_helper.from_array(np.arange(depth + 1, dtype=np.float32)),
    }
    model, feeds = ml("TreeEnsemble", floats([[-3], [77.5], [1e9]]), version=5, n_targets=1, tree_roots=[0], **chain)
    for result in (ferrule.compile(model, device=device).run(feeds), ferrule._interpret(model, feeds)):
        assert result["y0"].tolist() == [[0], [78], [depth]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "tree 0 has a cycle"),
        ({"nodes_modes": ["BRANCH_LEQ", "BRANCH_LT", "LEAF"], "nodes_truenodeids": [1, 1, 0]}, "has a cycle"),
        ({"nodes_falsenodeids": [9, 0, 0]}, "tree 0 has no node 9"),
        ({"nodes_nodeids": [0, 1, 1]}, "two nodes with the id 1"),
        ({"nodes_featureids": [2, 0, 0]}, "test feature 2, and the input has 2"),
        ({"nodes_featureids": [-1, 0, 0]}, "no feature -1"),
        ({"target_ids": [0, 1]}, "target 1, and there are 1"),
        ({"nodes_values": [0.5]}, "'nodes_values' has 1 entries, and needs 3"),
        ({"nodes_modes": ["BRANCH_ODD", "LEAF", "LEAF"]}, "unknown mode 'BRANCH_ODD'"),
        ({"base_values": [1.0, 2.0]}, "'base_values' has 2 entries"),
    ],
)
def test_a_broken_tree_is_refused(change, cause):
    with pytest.raises(ferrule.ModelError, match=cause):
        ferrule.compile(ml("TreeEnsembleRegressor", normal(1, 2), **STUMP | change)[0])


def test_the_text_of_a_forest_is_checked():
    model, feeds = ml("TreeEnsembleRegressor", normal(9, 2), **STUMP)
    text = ferrule._inspect(model)
    assert_close(ferrule.compile(text.encode()).run(feeds), reference(model, feeds))
    with pytest.raises(ferrule.ModelError, match="targets are out of range"):
        ferrule.compile(text.replace("targets = 1", "targets = 0").replace("targets=1", "targets=0").encode())


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Normalizer", [floats([[-4, 2], [-1, -2], [0, 0]])], {"norm": "MAX"}),
        ("Normalizer", [np.int64([3, -1])], {"norm": "L1"}),
        ("Scaler", [np.int32([[1, 2]])], {"offset": [1.5], "scale": [2.0]}),
        ("Imputer", [np.int64([[4, 2], [2, 4]])], {"imputed_value_int64s": [7, 8], "replaced_value_int64": 4}),
        ("FeatureVectorizer", [normal(2, 3), normal(2, 2)], {"inputdimensions": [2, 4]}),
        ("ArrayFeatureExtractor", [normal(4), np.int64([[3], [0]])], {}),
        ("OneHotEncoder", [floats([[1.7, 5], [9, 2]])], {"cats_int64s": [9, 1, 2]}),
        (
            "LabelEncoder",
            [floats([np.nan, -0.0, 3, 8])],
            {"keys_floats": [3, np.nan, 0], "values_int64s": [1, 2, 3], "version": 4},
        ),
        ("LabelEncoder", [np.arange(-9, 999)], {"keys_int64s": range(900, 0, -3), "values_floats": normal(300)}),
        (
            "LinearRegressor",
            [normal(2, 1) / 9],
            {"coefficients": [1.0], "intercepts": [0.5], "post_transform": "PROBIT"},
        ),
        ("SVMRegressor", [normal(3, 2)], {"coefficients": [1.0, 2.0], "rho": [0.5], "kernel_params": [0.0] * 3}),
    ],
)
def test_one_op(op, operands, attributes, device):
    assert_matches_onnx_runtime(*ml(op, *operands, **attributes), device=device)


def test_an_unknown_category_can_fail_the_run():
    model, feeds = ml("OneHotEncoder", np.int64([1, 4]), cats_int64s=[1, 2], zeros=0)
    with pytest.raises(ferrule.InputError, match="the_node"):
        ferrule.compile(model).run(feeds)


def test_maps_become_tensors():
    model = parse("""
    g (map(int64, float) m) => (float[1, n] dense, int64[1, 6] sparse, float[1, 3] listed) {
        dense = ai.onnx.ml.CastMap(m)
        sparse = ai.onnx.ml.CastMap<map_form = "SPARSE", max_map = 6, cast_to = "TO_INT64">(m)
        listed = ai.onnx.ml.DictVectorizer<int64_vocabulary = [4, 0, 1]>(m)
    }""")
    assert_matches_onnx_runtime(model, {"m": {4: 2.5, 1: -3.0, 9: 7.0}})


def test_categories_map_both_ways():
    model = parse("""
    g (string[n] x) => (int64[n] codes, string[n] back) {
        codes = ai.onnx.ml.CategoryMapper<cats_strings = ["b", "a"], cats_int64s = [5, 9]>(x)
        back = ai.onnx.ml.CategoryMapper<cats_strings = ["B", "A"], cats_int64s = [5, 9]>(codes)
    }""")
    assert_matches_onnx_runtime(model, {"x": np.array(["a", "A", "b", "c"], object)})
