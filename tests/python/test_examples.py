"""Each example checks its own result."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", ["embed_sentences", "train_digits", "fine_tune_minilm", "ray_batches"])
def test_example(name, tmp_path):
    # The model stays in the user's cache, and Ray keeps to this machine.
    settings = {
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    result = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
