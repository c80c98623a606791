// Builds a model with state, compiles it once, and runs it on batches of different sizes.
#include <ferrule/ferrule.hpp>
#include <iostream>
#include <vector>

namespace {

/// The mean of every sample so far.
ferrule::Graph running_mean() {
  ferrule::Graph graph("running_mean");
  const ferrule::Value samples = graph.input("samples", {"batch"});
  const ferrule::Value total = graph.state("total", {});
  const ferrule::Value count = graph.state("count", {});

  const ferrule::Value new_total = total + sum(samples, {0});
  const ferrule::Value new_count = count + cast(graph.size("batch"), ferrule::DType::f32);
  graph.update(total, new_total);
  graph.update(count, new_count);
  graph.output("mean", new_total / new_count);
  return graph;
}

}  // namespace

int main() {
  try {
    const ferrule::Model model = ferrule::compile(running_mean());  // Or the path of an ONNX file.
    for (std::vector<float> batch : {std::vector<float>{1, 2, 3}, {10}, {4, 4}}) {
      const ferrule::Tensor samples(ferrule::DType::f32, {std::ssize(batch)}, batch.data());
      const std::vector<ferrule::Tensor> outputs = model.run({{"samples", samples}});
      std::cout << "mean so far: " << outputs[0].values<float>()[0] << '\n';
    }
  } catch (const ferrule::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
