#include "ferrule/options.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>

#include "ferrule/error.hpp"

namespace ferrule {
namespace {

using Json = nlohmann::ordered_json;

// Far above any machine's core count, so that only a slip of the keyboard reaches it.
constexpr int max_threads = 4096;
constexpr std::array<std::string_view, 3> precision_names{"f32", "f16", "bf16"};

template <class Integer>
std::optional<Integer> parse_integer(std::string_view text) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

template <class Integer>
bool holds(const Json& value) {
  using Limits = std::numeric_limits<Integer>;
  if (value.is_number_unsigned()) return value.get<std::uint64_t>() <= Limits::max();
  return value.is_number_integer() && value >= Limits::min() && value <= Limits::max();
}

Json integer_from_text(std::string_view text) {
  const auto value = parse_integer<std::int64_t>(text);
  return value ? Json(*value) : Json(text);
}

Json switch_from_text(std::string_view text) {
  std::string word(text);
  std::ranges::transform(word, word.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (word == "1" || word == "true" || word == "on" || word == "yes") return true;
  if (word == "0" || word == "false" || word == "off" || word == "no") return false;
  return text;
}

Json sizes_from_text(std::string_view text) {
  Json sizes = Json::object();
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view pair = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(pair.size() + 1, rest.size()));
    const std::size_t equals = pair.rfind('=');
    if (equals == std::string_view::npos) return text;
    sizes[std::string(pair.substr(0, equals))] = integer_from_text(pair.substr(equals + 1));
  }
  return sizes;
}

/// Every source of options goes through JSON values. Text that does not parse stays a string, which `accepts` refuses.
struct Type {
  std::string_view name;
  std::string_view expectation;
  Json (*from_text)(std::string_view);
  bool (*accepts)(const Json&);
};

constexpr Type string_type{"string", "a string", [](std::string_view text) { return Json(text); },
                           [](const Json& value) { return value.is_string(); }};
constexpr Type integer_type{"integer", "a 32-bit integer", integer_from_text, holds<int>};
constexpr Type count_type{"count", "an integer from 0 to 4294967295", integer_from_text, holds<std::uint32_t>};
constexpr Type switch_type{"bool", "true or false", switch_from_text,
                           [](const Json& value) { return value.is_boolean(); }};
constexpr Type sizes_type{
    "sizes", R"(symbols with integer sizes, such as batch=1,sequence=128 in text or {"batch": 1} in JSON and Python)",
    sizes_from_text, [](const Json& value) {
      return value.is_object() && std::all_of(value.begin(), value.end(), holds<std::int64_t>);
    }};

struct Row {
  std::string_view name;
  const Type* type;
  std::string default_text;
  std::string_view help;
  void (*write)(CompileOptions&, const Json&);
  Json (*read)(const CompileOptions&);
};

[[noreturn]] void refuse(std::string_view option, std::string_view expectation, const Json& value) {
  const auto is_flat = [](const Json& item) { return item.is_primitive(); };
  const std::string given = std::all_of(value.begin(), value.end(), is_flat)
                                ? value.dump(-1, ' ', false, Json::error_handler_t::replace)
                                : fmt::format("a nested {}", value.type_name());
  throw OptionError(fmt::format("option '{}' takes {}, not {}", option, expectation, given));
}

std::string device_name(Device device) {
  if (device.kind == Device::Kind::cpu) return "cpu";
  return device.index == 0 ? "cuda" : fmt::format("cuda:{}", device.index);
}

Precision precision_named(const std::string& name) {
  const auto* found = std::ranges::find(precision_names, name);
  if (found == precision_names.end()) {
    refuse("precision", fmt::format("one of {}", fmt::join(precision_names, ", ")), name);
  }
  return static_cast<Precision>(found - precision_names.begin());
}

// The XDG rule: a relative path is ignored. With no home either, there is nowhere to keep a cache.
std::string default_cache_dir() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache && *cache == '/') return std::filesystem::path(cache) / "ferrule";
  const char* home = std::getenv("HOME");
  return home && *home == '/' ? (std::filesystem::path(home) / ".cache/ferrule").string() : "";
}

// Built on each use, since a default depends on the environment.
std::vector<Row> rows() {
  using Options = CompileOptions;
  return {
      {"device", &string_type, "cpu",
       "Where the model runs: cpu, cuda or cuda:N. That device is used, or the call fails.",
       [](Options& options, const Json& value) { options.device(value.get<std::string>()); },
       [](const Options& options) -> Json { return device_name(options.device()); }},
      {"target", &string_type, "host",
       "The processor to generate code for: host, an x86 name such as x86-64-v3 or znver4, or a GPU such as sm_90.",
       [](Options& options, const Json& value) { options.target(value.get<std::string>()); },
       [](const Options& options) -> Json { return options.target(); }},
      {"threads", &integer_type, "0", "CPU threads for a run. 0 uses every core that the process is allowed.",
       [](Options& options, const Json& value) { options.threads(value.get<int>()); },
       [](const Options& options) -> Json { return options.threads(); }},
      {"precision", &string_type, "f32",
       "The type of products and activations: f32, f16 or bf16. Inputs and outputs keep their types.",
       [](Options& options, const Json& value) { options.precision(precision_named(value.get<std::string>())); },
       [](const Options& options) -> Json {
         return precision_names.at(static_cast<std::size_t>(options.precision()));
       }},
      {"opt_level", &integer_type, "2", "LLVM's optimisation level, 0 to 3.",
       [](Options& options, const Json& value) { options.opt_level(value.get<int>()); },
       [](const Options& options) -> Json { return options.opt_level(); }},
      {"effort", &integer_type, "1",
       "On a GPU: 0 compiles one tiling for each product, 1 chooses among a few by estimate, 2 times a shortlist, and "
       "3 searches widely.",
       [](Options& options, const Json& value) { options.effort(value.get<int>()); },
       [](const Options& options) -> Json { return options.effort(); }},
      {"autotune_level", &integer_type, "-1",
       "On a GPU: 0 trusts estimates, 1 to 3 time more and more tilings, and 4 also checks their results. -1 follows "
       "effort.",
       [](Options& options, const Json& value) { options.autotune_level(value.get<int>()); },
       [](const Options& options) -> Json { return options.autotune_level(); }},
      {"exhaustive_tiling_search", &switch_type, "false",
       "On a GPU: time every legal tiling. Results are kept in the cache.",
       [](Options& options, const Json& value) { options.exhaustive_tiling_search(value.get<bool>()); },
       [](const Options& options) -> Json { return options.exhaustive_tiling_search(); }},
      {"disable_device_graph", &switch_type, "false", "On a GPU: launch kernels one by one, not as one CUDA graph.",
       [](Options& options, const Json& value) { options.disable_device_graph(value.get<bool>()); },
       [](const Options& options) -> Json { return options.disable_device_graph(); }},
      {"verbose", &switch_type, "false", "Print each pass with its time and node count to standard error.",
       [](Options& options, const Json& value) { options.verbose(value.get<bool>()); },
       [](const Options& options) -> Json { return options.verbose(); }},
      {"dim_binding", &sizes_type, "", "Fix symbolic dimensions at compile time, as in batch=1,sequence=128.",
       [](Options& options, const Json& value) { options.dim_binding(value.get<DimBinding>()); },
       [](const Options& options) -> Json { return options.dim_binding(); }},
      {"scan_unroll_max_length", &count_type, "64",
       "Loops, scans and recurrent layers of at most this known length are unrolled. 0 never unrolls.",
       [](Options& options, const Json& value) { options.scan_unroll_max_length(value.get<std::uint32_t>()); },
       [](const Options& options) -> Json { return options.scan_unroll_max_length(); }},
      {"cache_dir", &string_type, default_cache_dir(),
       "Where compiled kernels are kept between processes. Empty turns the cache on disk off.",
       [](Options& options, const Json& value) { options.cache_dir(value.get<std::string>()); },
       [](const Options& options) -> Json { return options.cache_dir(); }},
  };
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> costs(b.size() + 1);
  std::iota(costs.begin(), costs.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = costs[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = costs[j];
      costs[j] = std::min({replace, costs[j] + 1, costs[j - 1] + 1});
    }
  }
  return costs.back();
}

Row row_named(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Row& row : rows()) {
    if (row.name == name) return row;
    names.push_back(row.name);
  }
  const auto closest = std::ranges::min(names, {}, [&](std::string_view known) { return edit_distance(name, known); });
  throw OptionError(fmt::format("unknown option '{}'. Did you mean '{}'? The options are: {}", name, closest,
                                fmt::join(names, ", ")));
}

void assign(CompileOptions& options, const Row& row, const Json& value) {
  if (!row.type->accepts(value)) refuse(row.name, row.type->expectation, value);
  row.write(options, value);
}

std::string variable_of(const Row& row) {
  std::string variable = fmt::format("FERRULE_{}", row.name);
  std::ranges::transform(variable, variable.begin(), [](unsigned char letter) { return std::toupper(letter); });
  return variable;
}

Json parse_object(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw OptionError("the options are saved as UTF-16; save them as UTF-8");
  }
  Json object;
  try {
    object = Json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();  // It opens with the library's "[json.exception.N] ".
    throw OptionError(fmt::format("the options are not valid JSON: {}", reason.substr(reason.find(' ') + 1)));
  }
  if (!object.is_object()) {
    throw OptionError(fmt::format("the options must be a JSON object, not JSON of type {}", object.type_name()));
  }
  return object;
}

}  // namespace

CompileOptions::CompileOptions() {
  for (const Row& row : rows()) assign(*this, row, row.type->from_text(row.default_text));
}

std::vector<OptionInfo> CompileOptions::table() {
  std::vector<OptionInfo> table;
  for (const Row& row : rows()) {
    table.push_back({std::string(row.name), std::string(row.type->name), row.default_text, variable_of(row),
                     std::string(row.help), row.type == &switch_type});
  }
  return table;
}

CompileOptions& CompileOptions::apply_env() {
  for (const Row& row : rows()) {
    const std::string variable = variable_of(row);
    const char* text = std::getenv(variable.c_str());
    if (!text) continue;
    try {
      assign(*this, row, row.type->from_text(text));
    } catch (const OptionError& error) {
      throw OptionError(fmt::format("{}: {}", variable, error.what()));
    }
  }
  return *this;
}

CompileOptions& CompileOptions::apply_json(std::string_view json) {
  const Json object = parse_object(json);
  CompileOptions changed = *this;  // A refused member leaves every option as it was.
  for (const auto& member : object.items()) assign(changed, row_named(member.key()), member.value());
  return *this = std::move(changed);
}

CompileOptions& CompileOptions::set(std::string_view name, std::string_view text) {
  const Row row = row_named(name);
  assign(*this, row, row.type->from_text(text));
  return *this;
}

std::string CompileOptions::to_json() const {
  Json object;
  for (const Row& row : rows()) object[std::string(row.name)] = row.read(*this);
  return object.dump(-1, ' ', false, Json::error_handler_t::replace);
}

CompileOptions& CompileOptions::device(std::string_view name) {
  constexpr std::string_view numbered = "cuda:";
  const int index = name.starts_with(numbered) ? parse_integer<int>(name.substr(numbered.size())).value_or(-1) : 0;
  const bool is_cuda = name == "cuda" || name.starts_with(numbered);
  if (index < 0 || (!is_cuda && name != "cpu")) refuse("device", "cpu, cuda or cuda:N", name);
  device_ = {is_cuda ? Device::Kind::cuda : Device::Kind::cpu, index};
  return *this;
}

CompileOptions& CompileOptions::target(std::string_view name) {
  const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) || letter == '-' || letter == '_'; };
  if (name.empty() || !std::ranges::all_of(name, is_plain)) {
    refuse("target", "host or one processor's name, such as x86-64-v3 or sm_90", name);
  }
  target_ = name;
  return *this;
}

CompileOptions& CompileOptions::threads(int count) {
  if (count < 0 || count > max_threads) {
    refuse("threads", fmt::format("1 to {}, or 0 for every allowed core", max_threads), count);
  }
  threads_ = count;
  return *this;
}

CompileOptions& CompileOptions::precision(Precision value) {
  precision_ = value;
  return *this;
}

CompileOptions& CompileOptions::opt_level(int level) {
  if (level < 0 || level > 3) refuse("opt_level", "0, 1, 2 or 3", level);
  opt_level_ = level;
  return *this;
}

CompileOptions& CompileOptions::effort(int level) {
  if (level < 0 || level > 3) refuse("effort", "a level from 0 to 3", level);
  effort_ = level;
  return *this;
}

CompileOptions& CompileOptions::autotune_level(int level) {
  if (level < -1 || level > 4) refuse("autotune_level", "a level from 0 to 4, or -1 to follow effort", level);
  autotune_level_ = level;
  return *this;
}

CompileOptions& CompileOptions::exhaustive_tiling_search(bool on) {
  exhaustive_tiling_search_ = on;
  return *this;
}

CompileOptions& CompileOptions::disable_device_graph(bool on) {
  disable_device_graph_ = on;
  return *this;
}

CompileOptions& CompileOptions::verbose(bool on) {
  verbose_ = on;
  return *this;
}

CompileOptions& CompileOptions::dim_binding(DimBinding sizes) {
  for (const auto& [symbol, size] : sizes) {
    if (symbol.empty()) refuse("dim_binding", "a name for each symbol", symbol);
    if (size < 0) refuse("dim_binding", fmt::format("a size of 0 or more for '{}'", symbol), size);
  }
  dim_binding_ = std::move(sizes);
  return *this;
}

CompileOptions& CompileOptions::scan_unroll_max_length(std::uint32_t length) {
  scan_unroll_max_length_ = length;
  return *this;
}

CompileOptions& CompileOptions::cache_dir(std::string path) {
  if (path.find('\0') != std::string::npos) refuse("cache_dir", "a path with no null character", path);
  cache_dir_ = std::move(path);
  return *this;
}

}  // namespace ferrule
