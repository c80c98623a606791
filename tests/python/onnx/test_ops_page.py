"""docs/ops.md lists exactly the ops that the importer knows."""

import onnx
import pytest

import ferrule
from ops_page import PAGE, converters, page
from small_models import single


def test_page_is_current():
    assert PAGE.read_text() == page(), "run tests/python/onnx/ops_page.py"


def is_known(op):
    model, _ = single(op, unexpected=1)
    with pytest.raises(ferrule.ModelError) as refusal:
        ferrule.compile(model)
    return not any(reason in str(refusal.value) for reason in ("unknown op", "text is not processed"))


def test_listed_ops_are_known_and_no_other_is():
    standard = {f"{schema.domain}::{schema.name}".lstrip(":") for schema in onnx.defs.get_all_schemas()}
    assert set(filter(is_known, standard | set(converters()))) == set(converters())
