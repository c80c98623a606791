"""Each example checks its own result."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, folder, *arguments):
    # Ray asks the clouds' metadata services where it runs, even with its statistics off, unless it finds this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    # The model stays in the user's cache, and Ray keeps to this machine.
    settings = {
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    result = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py", *arguments],
        cwd=folder,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", ["embed_sentences", "train_digits", "fine_tune_minilm", "ray_batches"])
def test_example(name, tmp_path):
    run_example(name, tmp_path)


@pytest.mark.unsanitized
def test_replicas_under_ray_serve(tmp_path):
    pytest.importorskip("ray.serve", reason="it needs ray[serve]", exc_type=ImportError)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    run_example("ray_serve", tmp_path, "--port", str(port))
