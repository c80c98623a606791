#include "import/stablehlo/importer.hpp"

#include "import/stablehlo/ops/families.hpp"

namespace ferrule::stablehlo {
namespace {

// Functions that call each other twice grow exponentially.
constexpr Int max_operations = 1'000'000;
constexpr std::size_t max_listed_blockers = 20;

/// Ends the import at once.
struct TooLarge : ModelError {
  using ModelError::ModelError;
};

void check_count(Int count, const Operation& op) {
  if (count <= max_operations) return;
  fail<TooLarge>("line {}, column {}: the module has more than the limit of {} ops once its calls are inlined", op.line,
                 op.column, max_operations);
}

/// A custom call goes by its target.
std::string key_of(const Operation& op) {
  const Attribute* target = find_attribute(op.attributes, "call_target_name");
  return op.name == "stablehlo.custom_call" && target ? "@" + target->text : op.name;
}

void check_type(Builder& b, Item& item, const TensorType& type) {
  const Value x = item.real;
  Shape declared;
  for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
    const bool is_open = !type.shape[axis] && axis < x->shape().size();
    declared.push_back(is_open ? x->shape()[axis] : type.shape[axis].value_or(0));
  }
  if (x->dtype() != type.dtype || type.is_complex != (item.imaginary != nullptr)) {
    fail("it has {}{} where {}{} is declared", item.imaginary ? "complex " : "", name_of(x->dtype()),
         type.is_complex ? "complex " : "", name_of(type.dtype));
  }
  item = {conformed(b, x, declared), item.imaginary ? conformed(b, item.imaginary, declared) : nullptr};
}

}  // namespace

Importer::Importer(const Module& module) : module_(module) { extent_of(module.functions.at(module.entry).body, 0); }

std::vector<const Region*> Importer::regions_under(const Operation& op) const {
  std::vector<const Region*> regions;
  for (const Region& region : op.regions) regions.push_back(&region);
  for (const std::string_view name : {"callee", "decomposition", "called_computations"}) {
    const Attribute* named = find_attribute(op.attributes, name);
    if (!named) continue;
    const auto function = module_.functions.find(named->items.empty() ? named->text : named->items.front().text);
    if (function != module_.functions.end()) regions.push_back(&function->second.body);
  }
  return regions;
}

Importer::Extent Importer::extent_of(const Region& region, int depth) {
  if (extents_.contains(&region)) return extents_[&region];
  Extent extent;
  for (const Operation& op : region.operations) {
    for (const Region* inner : regions_under(op)) {
      const Extent found = depth < max_nesting ? extent_of(*inner, depth + 1) : Extent();
      extent = {extent.operations + found.operations, std::max(extent.depth, found.depth + 1)};
    }
    if (depth + extent.depth > max_nesting) {
      fail("line {}, column {}: calls and regions are recursive, or nest deeper than the limit of {}", op.line,
           op.column, max_nesting);
    }
    check_count(++extent.operations, op);
  }
  return extents_[&region] = extent;
}

Items Importer::convert_function(Builder& b, const std::string& name, const Items& arguments) {
  const auto found = module_.functions.find(name);
  if (found == module_.functions.end()) fail("there is no function @{}", name);
  Frame frame(found->second.value_count);
  return convert_region(b, frame, found->second.body, arguments);
}

Items Importer::convert_region(Builder& b, Frame& frame, const Region& region, const Items& arguments) {
  if (arguments.size() != region.arguments.size())
    fail("a body that takes {} arguments is given {}", region.arguments.size(), arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    Item& argument = frame[region.arguments[i].id] = arguments[i];
    check_type(b, argument, region.arguments[i].type);
  }
  const std::string source = b.source();
  for (const Operation& op : region.operations)
    convert_operation(b, frame, op, &op == &region.operations.back() ? nullptr : &op + 1);
  b.set_source(source);
  Items results;
  for (const ValueId id : region.returned) {
    if (!results.emplace_back(frame[id]).real) throw AlreadyReported();
  }
  return results;
}

void Importer::convert_operation(Builder& b, Frame& frame, const Operation& op, const Operation* following) {
  check_count(++converted_, op);
  for (const ValueId id : op.results) frame[id] = {};
  Call call(*this, b, frame, op);
  call.following = following;
  const Converter* converter = converter_for(key_of(op));
  if (!converter || std::ranges::count(call.operands, nullptr, &Item::real) > 0) return find_unknown_ops(op);

  const std::string name = name_in(op.location, module_);
  b.set_source(name.empty() ? fmt::format("{} at line {}", key_of(op), op.line) : name);
  try {
    for (const TensorType& type : op.result_types) {
      if (!type.unsupported.empty()) fail("the type '{}' is not supported", type.unsupported);
    }
    Items results = convert(*converter, call);
    if (results.size() != op.results.size() || results.size() != op.result_types.size())
      fail("it has {} results, not {} with {} types", results.size(), op.results.size(), op.result_types.size());
    for (std::size_t i = 0; i < results.size(); ++i) check_type(b, results[i], op.result_types[i]);
    for (std::size_t i = 0; i < results.size(); ++i) frame[op.results[i]] = results[i];
  } catch (const TooLarge&) {
    throw;
  } catch (const ModelError& error) {
    refuse(op, error.what());
  } catch (const InputError& error) {
    // Sizes that overflow.
    refuse(op, error.what());
  } catch (const AlreadyReported&) {
    find_unknown_ops(op);
  }
}

// Without its operands an op cannot be converted, but its name can still be checked.
void Importer::find_unknown_ops(const Operation& op) {
  if (const std::string key = key_of(op); !converter_for(key)) refuse(op, why_refused(key));
  for (const Region* region : regions_under(op)) {
    if (!searched_.insert(region).second) continue;
    for (const Operation& inner : region->operations) find_unknown_ops(inner);
  }
}

void Importer::refuse(const Operation& op, std::string_view reason) {
  const std::string key = key_of(op);
  const std::string name = name_in(op.location, module_);
  blockers_.try_emplace({op.line, op.column}, fmt::format("  line {}, column {}: {}{}{}: {}.", op.line, op.column,
                                                          key.starts_with('@') ? "custom call " : "", key,
                                                          name.empty() ? "" : fmt::format(" ({})", name), reason));
}

void Importer::report_blockers() const {
  if (blockers_.empty()) return;
  std::vector<std::string> lines;
  for (const auto& [place, line] : blockers_) lines.push_back(line);
  if (lines.size() > max_listed_blockers) {
    lines.resize(max_listed_blockers);
    lines.push_back(fmt::format("  and {} more", blockers_.size() - max_listed_blockers));
  }
  fail("{} op{} cannot be compiled\n{}", blockers_.size(), blockers_.size() == 1 ? "" : "s", fmt::join(lines, "\n"));
}

}  // namespace ferrule::stablehlo
