#include "model/specializations.hpp"

#include <algorithm>

#include "runtime/tensors.hpp"

namespace ferrule::detail {
namespace {

using runtime::on_host;

// Each holds its own copy of the weights.
constexpr int max_variants = 16;

LoadedSource outliving_call(LoadedSource source) {
  source.outlive_call();
  return source;
}

}  // namespace

Specializations::Specializations(LoadedSource loaded, const CompileOptions& options, onnx::Undecided decided)
    : source(outliving_call(std::move(loaded))),
      options_(options),
      decided_(std::make_shared<onnx::Undecided>(std::move(decided))) {}

std::shared_ptr<const CompiledGraph> Specializations::for_inputs(std::span<const Tensor> inputs, void* stream) {
  const std::shared_ptr<const onnx::Undecided> decided = [&] {
    const std::scoped_lock lock(mutex_);
    return decided_;
  }();
  const std::string key = key_of(*decided, inputs, stream);
  const std::shared_ptr<Entry> entry = entry_for(key);
  std::unique_lock compiling(entry->compiling);
  const bool is_compiled_here = !entry->variant;
  try {
    if (is_compiled_here) compile(entry, *decided, inputs, stream);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    entries_.remove(entry);
    throw;
  }
  // If the compile that this run waited for found more that matters, its program may not suit these inputs.
  if (entry->key == key || is_compiled_here) return entry->variant;
  compiling.unlock();
  return for_inputs(inputs, stream);
}

std::string Specializations::key_of(const onnx::Undecided& decided, std::span<const Tensor> inputs,
                                    void* stream) const {
  const ir::Sizes sizes(source.inputs(), inputs, {});
  std::string key;
  for (const std::string& symbol : decided.symbols)
    key += fmt::format("{} = {}, ", sym::quoted(symbol), sizes.of(sym::symbol(symbol)));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!decided.inputs.contains(source.inputs()[i].name)) continue;
    const Tensor values = on_host(inputs[i], stream);
    key += fmt::format("{} = {}{}", i, values.shape(), raw_bytes(values));
  }
  return key;
}

std::shared_ptr<Specializations::Entry> Specializations::entry_for(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) return entries_.emplace_front(std::make_shared<Entry>(key));
  entries_.splice(entries_.begin(), entries_, found);
  return entries_.front();
}

void Specializations::compile(const std::shared_ptr<Entry>& entry, onnx::Undecided decided,
                              std::span<const Tensor> inputs, void* stream) {
  std::vector<Tensor> readable;
  for (const Tensor& input : inputs) readable.push_back(on_host(input, stream));
  const auto variant = std::make_shared<const CompiledGraph>(source.import_for(readable, decided), options_);
  std::string key = key_of(decided, readable, stream);

  std::vector<std::shared_ptr<Entry>> evicted;  // Freed after the lock is released.
  const std::scoped_lock lock(mutex_);
  entry->key = std::move(key);
  entry->variant = variant;
  decided.inputs.insert(decided_->inputs.begin(), decided_->inputs.end());
  decided.symbols.insert(decided_->symbols.begin(), decided_->symbols.end());
  decided_ = std::make_shared<onnx::Undecided>(std::move(decided));
  for (int kept = 0; const std::shared_ptr<Entry>& each : entries_) {
    if (each->variant && ++kept > max_variants) evicted.push_back(each);
  }
  for (const std::shared_ptr<Entry>& each : evicted) entries_.remove(each);
}

}  // namespace ferrule::detail
