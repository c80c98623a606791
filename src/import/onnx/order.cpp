#include "import/onnx/order.hpp"

#include <unordered_map>
#include <unordered_set>

#include "base/check.hpp"

namespace ferrule::onnx {
namespace {

/// A node's inputs, and the names that its subgraphs take from outside themselves.
std::vector<Text> names_read(const NodeProto& node) {
  std::vector<Text> names = node.inputs;
  for (const AttributeProto& attribute : node.attributes) {
    if (!attribute.graph) continue;
    std::unordered_set<Text> own;
    std::vector<Text> read;
    for (const auto& input : attribute.graph->inputs) own.insert(input.name);
    for (const auto& initializer : attribute.graph->initializers) own.insert(initializer.name);
    for (const auto& output : attribute.graph->outputs) read.push_back(output.name);
    for (const NodeProto& inner : attribute.graph->nodes) {
      own.insert(inner.outputs.begin(), inner.outputs.end());
      for (const Text name : names_read(inner)) read.push_back(name);
    }
    std::erase_if(read, [&](Text name) { return own.contains(name); });
    names.insert(names.end(), read.begin(), read.end());
  }
  return names;
}

}  // namespace

std::string display_name(const NodeProto& node) {
  if (!node.name.empty()) return std::string(node.name);
  return fmt::format("{}:{}", node.op_type, node.outputs.empty() ? "" : node.outputs.front());
}

std::vector<const NodeProto*> needed_nodes(const GraphProto& graph, bool needs_all) {
  const std::size_t count = graph.nodes.size();
  std::unordered_map<Text, std::size_t> producers;
  for (std::size_t i = 0; i < count; ++i) {
    for (const Text name : graph.nodes[i].outputs) {
      if (!name.empty() && !producers.emplace(name, i).second) fail("two nodes give the value '{}'", name);
    }
  }
  const auto producers_of = [&](const std::vector<Text>& names) {
    std::vector<std::size_t> found;
    for (const Text name : names) {
      if (const auto entry = producers.find(name); entry != producers.end()) found.push_back(entry->second);
    }
    return found;
  };

  std::vector<Text> outputs;
  for (const auto& output : graph.outputs) outputs.push_back(output.name);
  for (const NodeProto& node : graph.nodes) {
    if (needs_all) outputs.insert(outputs.end(), node.outputs.begin(), node.outputs.end());
  }
  enum class Mark : std::uint8_t { unneeded, needed, open, placed };
  std::vector<Mark> marks(count, Mark::unneeded);
  std::vector<std::vector<std::size_t>> waits_for(count);
  for (std::vector<std::size_t> pending = producers_of(outputs); !pending.empty();) {
    const std::size_t next = pending.back();
    pending.pop_back();
    if (marks[next] != Mark::unneeded) continue;
    marks[next] = Mark::needed;
    waits_for[next] = producers_of(names_read(graph.nodes[next]));
    pending.insert(pending.end(), waits_for[next].begin(), waits_for[next].end());
  }

  std::vector<const NodeProto*> order;
  for (std::size_t first = 0; first < count; ++first) {
    if (marks[first] != Mark::needed) continue;
    for (std::vector<std::size_t> path{first}; !path.empty();) {
      const std::size_t next = path.back();
      marks[next] = Mark::open;
      if (waits_for[next].empty()) {
        marks[next] = Mark::placed;
        order.push_back(&graph.nodes[next]);
        path.pop_back();
        continue;
      }
      const std::size_t producer = waits_for[next].back();
      waits_for[next].pop_back();
      if (marks[producer] == Mark::open) fail("the graph has a cycle through {}", display_name(graph.nodes[producer]));
      if (marks[producer] == Mark::needed) path.push_back(producer);
    }
  }
  return order;
}

}  // namespace ferrule::onnx
