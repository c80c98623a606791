#include "ferrule/options.hpp"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>
#include <filesystem>

#include "base/scaled_format.hpp"
#include "options/codecs.hpp"

namespace ferrule {

struct CompileOptions::Values {
#define FERRULE_OPTION(name, Type, ...) Type name{};
#include "ferrule/options.def"
#undef FERRULE_OPTION
};

namespace {

using namespace options;
using Values = CompileOptions::Values;

// Far above any machine's core count, so that only a slip of the keyboard reaches it.
constexpr int max_threads = 4096;
// From the widest element to a page.
constexpr int least_alignment = 8;
constexpr int most_alignment = 4096;

struct Row {
  std::string name;
  std::string type;
  std::string_view default_text;
  std::string_view alias;
  bool is_in_cache_key;
  std::string_view help;
  Names fields;
  void (*assign)(Values&, const Given&);
  Json (*value)(const Values&);
};

const std::vector<Row>& rows() {
  static const std::vector<Row> table{
#define FERRULE_OPTION(field, Type, ...)                                                \
  {#field,                                                                              \
   Codec<Type>::name(),                                                                 \
   __VA_ARGS__,                                                                         \
   field_names<Type>(),                                                                 \
   [](Values& values, const Given& given) { values.field = Codec<Type>::read(given); }, \
   [](const Values& values) { return Codec<Type>::write(values.field); }},
#include "ferrule/options.def"
#undef FERRULE_OPTION
  };
  return table;
}

const Row& row_named(std::string_view name) {
  Names names;
  for (const Row& row : rows()) {
    if (row.name == name || (row.alias == name && !name.empty())) return row;
    names.push_back(row.name);
  }
  for (const Row& row : rows()) {
    if (std::ranges::count(row.fields, name) == 0) continue;
    fail<OptionError>(R"('{0}' is a field of the option '{1}', and belongs inside it: {{"{1}": {{"{0}": ...}}}})", name,
                      row.name);
  }
  fail<OptionError>("unknown option '{}'. {}", name, suggestion(name, names, "options"));
}

std::string variable_of(std::string_view name) {
  std::string variable = fmt::format("FERRULE_{}", name);
  std::ranges::transform(variable, variable.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return variable;
}

// The XDG rule: a relative path is ignored. With no home either, there is nowhere to keep a cache.
std::string default_cache_dir() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache && *cache == '/') return std::filesystem::path(cache) / "ferrule";
  const char* home = std::getenv("HOME");
  return home && *home == '/' ? (std::filesystem::path(home) / ".cache/ferrule").string() : "";
}

void expect(bool holds, const std::string& option, std::string_view expectation, const Json& value) {
  if (!holds) Given(option, value).refuse(expectation);
}

void expect_between(const std::string& option, Int value, Int least, Int most) {
  Given(option, value).integer(least, most);
}

void settle(ScaledQuant& quant) {
  for (std::string* format : {&quant.format, &quant.lhs_format, &quant.rhs_format}) {
    *format = lower_case(*format) == "none" ? "" : lower_case(*format);
    if (format->empty() || scaled_format_named(*format)) continue;
    const Names named{"f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz", "f6e2m3", "f6e3m2", "f4e2m1", "int8"};
    fail<OptionError>("option 'scaled_quant' has no format '{}'. {}, and any fNeXmY with X >= 1 and N = 1 + X + Y <= 8",
                      *format, suggestion(*format, named, "formats"));
  }
  using enum ScaledQuant::Layout;
  const bool is_off =
      quant.lhs_format.empty() && quant.rhs_format.empty() && quant.layout.value_or(per_tensor) == per_tensor;
  if (quant.format.empty() && !is_off && (quant.lhs_format.empty() || quant.rhs_format.empty())) {
    fail<OptionError>("option 'scaled_quant' needs a format, or both an lhs_format and an rhs_format");
  }
  if (quant.layout || (quant.format.empty() && is_off)) return;
  // Integers have no exponent to absorb the outliers of other rows.
  const auto is_int8 = [&](const std::string& own) { return (own.empty() ? quant.format : own) == "int8"; };
  quant.layout = is_int8(quant.lhs_format) || is_int8(quant.rhs_format) ? per_row : per_tensor;
}

void settle(PackedBlocks& blocks) {
  if (blocks.data.dtype() == DType::u8) return;
  const Tensor bytes(DType::u8, blocks.data.shape());
  for (Int i = 0, size = bytes.size(); i < size; ++i) {
    const Number byte = element(blocks.data, i);
    expect(is_integer(blocks.data.dtype()) && byte.integer >= 0 && byte.integer < 256, "quant_param_bindings",
           "bytes as data", to_double(byte, blocks.data.dtype()));
    store_element(DType::u8, bytes.data(), i, byte);
  }
  blocks.data = bytes;
}

/// Checks what the types alone do not, and gives words one spelling. Names of passes and op kinds, and what a device
/// can honour, are checked by the compiler before it reads a model.
std::shared_ptr<const Values> settled(Values values) {
  expect(values.device.index >= 0, "device", "a device whose index is 0 or more", Codec<Device>::write(values.device));
  values.target = lower_case(values.target);
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) || letter == '-' || letter == '_' || letter == ',';
  };
  std::erase(values.target, ' ');
  expect(!values.target.empty() && std::ranges::all_of(values.target, is_plain), "target",
         "host or names of processors, such as x86-64-v3 or sm_90", values.target);
  const std::filesystem::path constants = values.constants_file;
  expect(constants.has_filename() && constants.is_relative() && std::ranges::count(constants, "..") == 0 &&
             values.constants_file.find('\0') == std::string::npos,
         "constants_file", "a relative name that stays inside its folder", values.constants_file);
  expect(values.cache_dir.find('\0') == std::string::npos, "cache_dir", "a path with no null character",
         values.cache_dir);
  expect_between("threads", values.threads, 0, max_threads);
  expect_between("opt_level", values.opt_level, 0, 3);
  expect_between("effort", values.effort, 0, 3);
  expect_between("autotune_level", values.autotune_level, -1, 4);
  expect_between("cache_max_bytes", values.cache_max_bytes, 0, INT64_MAX);
  expect_between("fusion_opts.max_steps", values.fusion_opts.max_steps, 0, 4096);
  expect_between("fusion_opts.max_inputs", values.fusion_opts.max_inputs, 0, 4096);
  expect_between("arena_alignment", values.arena_alignment, least_alignment, most_alignment);
  expect(std::has_single_bit(static_cast<unsigned>(values.arena_alignment)), "arena_alignment", "a power of two",
         values.arena_alignment);
  for (const auto& [symbol, size] : values.dim_binding) {
    expect(!symbol.empty(), "dim_binding", "a name for each symbol", symbol);
    expect_between("dim_binding." + symbol, size, 0, INT64_MAX);
  }
  settle(values.scaled_quant);
  values.policy = Codec<Policy>::read(Given("policy", Codec<Policy>::write(values.policy)));
  for (const auto& [name, tensor] : values.param_bindings) {
    expect(tensor.device() == Device(), "param_bindings", "tensors in host memory", name);
  }
  for (auto& [name, blocks] : values.quant_param_bindings) {
    expect(blocks.data.device() == Device(), "quant_param_bindings", "data in host memory", name);
    settle(blocks);
  }
  for (Names* words :
       {&values.optimize.names, &values.supported_ops, &values.force_common_kinds, &values.force_native_kinds}) {
    std::ranges::transform(*words, words->begin(), lower_case);
  }
  for (std::string& name : values.raise_kernels.names) {
    const Names known{"all", "reads", "result", "products"};
    name = known[Given::text("raise_kernels", name).choice(known)];
  }
  Names& donated = values.donated_args;
  if (donated.empty()) donated = {"none"};
  if (const std::string word = lower_case(donated[0]); donated.size() == 1 && (word == "auto" || word == "none"))
    donated = {word};
  return std::make_shared<const Values>(std::move(values));
}

}  // namespace

#define FERRULE_OPTION(name, Type, ...)                              \
  const Type& CompileOptions::name() const { return values_->name; } \
  CompileOptions& CompileOptions::name(Type value) {                 \
    Values changed = *values_;                                       \
    std::swap(changed.name, value);                                  \
    values_ = settled(std::move(changed));                           \
    return *this;                                                    \
  }
#include "ferrule/options.def"
#undef FERRULE_OPTION

CompileOptions::CompileOptions() {
  Values values;
  for (const Row& row : rows()) row.assign(values, Given::text(row.name, row.default_text));
  values.cache_dir = default_cache_dir();
  values_ = settled(std::move(values));
}

std::vector<OptionInfo> CompileOptions::table() {
  std::vector<OptionInfo> table;
  for (const Row& row : rows()) {
    table.push_back({row.name, row.type, std::string(row.default_text),
                     row.alias.empty() ? Names{} : Names{std::string(row.alias)}, variable_of(row.name),
                     std::string(row.help), row.type == Codec<bool>::name(), row.is_in_cache_key});
  }
  return table;
}

CompileOptions& CompileOptions::apply_env() {
  for (const Row& row : rows()) {
    for (const std::string_view name : {row.alias, std::string_view(row.name)}) {
      const char* text = name.empty() ? nullptr : std::getenv(variable_of(name).c_str());
      try {
        if (text) set(name, text);
      } catch (const OptionError& error) {
        fail<OptionError>("{}: {}", variable_of(name), error.what());
      }
    }
  }
  return *this;
}

CompileOptions& CompileOptions::apply_json(std::string_view json) {
  const Json object = parse_json(json);
  if (!object.is_object())
    fail<OptionError>("the options must be a JSON object, not JSON of type {}", object.type_name());
  Values changed = *values_;
  for (const auto& member : object.items()) {
    const Row& row = row_named(member.key());
    if (member.key() != row.name && object.contains(row.name)) {
      fail<OptionError>("option '{}' is given twice, once as '{}'", row.name, member.key());
    }
    const Given given(row.name, member.value());
    const bool lists_targets = row.name == "target" && member.value().is_array();
    row.assign(changed, lists_targets ? Given(row.name, fmt::to_string(fmt::join(given.names(), ","))) : given);
  }
  values_ = settled(std::move(changed));
  return *this;
}

CompileOptions& CompileOptions::set(std::string_view name, std::string_view text) {
  const Row& row = row_named(name);
  Values changed = *values_;
  row.assign(changed, Given::text(row.name, text));
  values_ = settled(std::move(changed));
  return *this;
}

PackedBlocks::Format PackedBlocks::format_named(std::string_view name) {
  return Codec<Format>::read(Given("format", name));
}

std::string CompileOptions::to_json() const {
  Json object;
  for (const Row& row : rows()) object[row.name] = row.value(*values_);
  return text_of(object);
}

std::string CompileOptions::to_json(std::string_view name) const { return text_of(row_named(name).value(*values_)); }

}  // namespace ferrule
