"""The programs in `fixtures/artifact-N`, and the runs whose results are kept beside them.

`python released_programs.py` writes the folder of the current format, with whichever Ferrule it imports. A folder never
changes afterwards, so a program here may only be added to.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import ferrule
from ferrule import ops
from support import normal

FIXTURES = Path(__file__).parents[1] / "fixtures"

CONTROL_FLOW = """<ir_version: 10, opset_import: ["": 21]>
g (float[n, 8] x, int64 trips, float limit, int64[2] shape) =>
  (float[n, 8] older, float[n, 8] newer, float[t, n, 8] history, float[t, n, 8] unchanged, float[m, 8] grown,
   float[u] sums, float[r, 8] chosen, float[n, 3] best, int64[n, 3] places, int64[2, k] positive, float[a, b] reshaped)
  <int64 two = {2}, bool always = {1}, int64[1] three = {3}, float zero = {0}> {
    hidden = MatMul(x, weights)
    older, newer, history, unchanged = Loop(trips, always, x, hidden)
        <body = each (int64 i, bool go, float[n, 8] a, float[n, 8] b) => (again, kept, mixed, shown, same) {
            again = Identity(go)
            kept = Identity(b)
            parity = Mod(i, two)
            is_odd = Cast<to = 9>(parity)
            mixed = If(is_odd) <
                then_branch = odd () => (squashed) { product = MatMul(a, weights) squashed = Tanh(product) },
                else_branch = even () => (total) { total = Add(a, b) }>
            shown = Identity(mixed)
            same = Identity(x)
        }>
    magnitudes = Abs(x)
    grown, sums = Loop("", always, magnitudes)
      <body = doubling (int64 j, bool on, float[?, 8] before) => (more, after, sum) {
        after = Concat<axis = 0>(before, before)
        sum = ReduceSum<keepdims = 0>(after)
        more = Less(sum, limit)
    }>
    has_trips = Greater(trips, two)
    chosen = If(has_trips) <
        then_branch = long () => (twice) { twice = Concat<axis = 0>(newer, x) },
        else_branch = short () => (once) { once = Identity(newer) }>
    best, places = TopK(hidden, three)
    is_positive = Greater(hidden, zero)
    positive = NonZero(is_positive)
    reshaped = Reshape(hidden, shape)
}"""


def control_flow():
    model = onnx.parser.parse_model(CONTROL_FLOW)
    model.graph.initializer.append(numpy_helper.from_array(normal(8, 8, seed=1) / 3, "weights"))
    return model


def control_flow_feeds():
    return [
        {
            "x": normal(rows, 8),
            "trips": np.array(trips),
            "limit": np.array(limit, np.float32),
            "shape": np.array([4, -1]),
        }
        for rows, trips, limit in [(3, 5, 100), (2, 0, 0), (5, 2, 300)]
    ]


def stateful():
    """State, params, a scan, a sort and a Fourier transform."""
    graph = ferrule.Graph()
    x, memory = graph.input("x", ["length", 8]), graph.state("memory", [1, 8])
    weights = graph.param("weights", [8, 8])

    def step(carried, rows):
        after = ops.tanh(carried[0] @ graph.constant(normal(8, 8, seed=2) / 3) + rows[0])
        return [after], [after]

    (last,), (all_steps,) = ops.scan(step, [memory], [x @ weights])
    graph.update(memory, last)
    graph.output("order", ops.argsort(all_steps))
    graph.output("y", ops.reshape(all_steps, [x.shape[0], 8]) @ ops.transpose(weights, [1, 0]))
    graph.output("spectrum", ops.fft(ops.reshape(last, [4, 2])))
    return graph


def straight():
    """No host op: attention of one query over a state, a product, and a donated input."""
    graph = ferrule.Graph()
    x, total = graph.input("x", [1, 2, 1, 16]), graph.input("total", [1, 2, 1, 16])
    keys = graph.state("keys", [1, 2, 200, 16])
    shifted = ops.concat([ops.narrow(keys, 2, 1, 199), x], 2)
    graph.update(keys, shifted)
    mixed = ops.attention(x, shifted, shifted)
    graph.output("y", total + mixed @ graph.param("weights", [16, 16]))
    return graph


@dataclass
class Program:
    source: Callable
    feeds: Callable
    options: dict = field(default_factory=dict)
    param_shape: tuple = ()

    def compile(self, **options):
        return self.with_first_param(ferrule.compile(self.source(), **self.options | options))

    def with_first_param(self, model):
        if self.param_shape:
            model.set_param("weights", normal(*self.param_shape, seed=3) / 3)
        return model

    def results(self, model):
        """Of each run in turn, and of one more after a param has changed."""
        runs = [model(**feeds) for feeds in self.feeds()]
        if self.param_shape:
            model.set_param("weights", normal(*self.param_shape, seed=4) / 3)
            runs.append(model(**self.feeds()[0]))
        return {f"{number} {name}": value for number, outputs in enumerate(runs) for name, value in outputs.items()}


def stateful_feeds():
    return [{"x": normal(length, 8, seed=length)} for length in (3, 70, 1)]


def straight_feeds():
    return [{"x": normal(1, 2, 1, 16, seed=run), "total": normal(1, 2, 1, 16, seed=9)} for run in range(3)]


PROGRAMS = {
    "control-flow": Program(control_flow, control_flow_feeds),
    "stateful": Program(stateful, stateful_feeds, param_shape=(8, 8)),
    "hoisted": Program(stateful, stateful_feeds, {"cache_param_invariant": True}, (8, 8)),
    "straight": Program(straight, straight_feeds, {"donated_args": ["total"]}, (16, 16)),
}
# For a GPU, with the precision that each is compiled in.
GPU_PROGRAMS = {"control-flow": "f32", "stateful": "f32", "straight": "f16"}
PROMPTS = [[5, 17, 3], [9], [2, 2, 40, 7, 11]]


def language_model_results(llm):
    return {
        "logits": llm.logits(PROMPTS[2]),
        "alone": np.array(list(llm.generate_tokens(PROMPTS[0], max_tokens=20))),
        "together": np.array(llm.generate_batch(PROMPTS, max_tokens=6)),
        "drawn": np.array(list(llm.generate_tokens(PROMPTS[0], max_tokens=8, temperature=0.8, seed=1))),
    }


def provider_session(model, config=None, **options):
    settings = onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == ferrule.ort.PROVIDER_NAME]
    settings.add_provider_for_devices(devices, options)
    for key, value in ((config or {}) | {"session.disable_cpu_ep_fallback": "1"}).items():
        settings.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(model, settings, enable_fallback=False)


def context_results(session):
    names = [output.name for output in session.get_outputs()]
    runs = [session.run(None, feeds) for feeds in control_flow_feeds()]
    return {
        f"{number} {name}": value for number, run in enumerate(runs) for name, value in zip(names, run, strict=True)
    }


def save(model, folder, suffixes=("bc", "so")):
    for suffix in suffixes:
        model.save(folder / f"model.{suffix}")
    if "so" in suffixes:
        # `load` reads only this section. The rest runs without Ferrule, so no later version can break it.
        subprocess.run(["objcopy", "--only-section", ".ferrule", folder / "model.so"], check=True)


def write_fixtures():
    sys.path.append(str(Path(__file__).with_name("llm")))
    from checkpoints import random_model, save_folder

    portable = {"target": "x86-64-v3"}
    root = FIXTURES / f"artifact-{PROGRAMS['straight'].compile().metadata['format_version']}"
    for name, program in PROGRAMS.items():
        model = program.compile(**portable)
        save(model, root / name)
        np.savez(root / name / "expected.npz", **program.results(model))
    for name, precision in GPU_PROGRAMS.items():
        # Without a GPU, a param can be given no value.
        options = PROGRAMS[name].options | {"device": "cuda", "target": "sm_90", "precision": precision}
        save(ferrule.compile(PROGRAMS[name].source(), **options), root / f"cuda-{name}", ["bc"])

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = save_folder(random_model("llama3", num_hidden_layers=1, hidden_size=12), Path(folder))
        llm = ferrule.llm.load(checkpoint, sequences=3, context=32, **portable)
    save(llm, root / "language-model", ["so"])
    np.savez(root / "language-model" / "expected.npz", **language_model_results(llm))

    (root / "context").mkdir()
    onnxruntime.register_execution_provider_library("ferrule", ferrule.ort.library_path())
    config = {"ep.context_enable": "1", "ep.context_file_path": str(root / "context" / "model.onnx")}
    session = provider_session(
        control_flow().SerializeToString(),
        config | {"ep.context_embed_mode": "1"},
        artifact_format="LLVM_IR",
        **portable,
    )
    np.savez(root / "context" / "expected.npz", **context_results(session))


if __name__ == "__main__":
    write_fixtures()
