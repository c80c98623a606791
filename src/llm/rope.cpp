#include "llm/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/check.hpp"

namespace ferrule::llm {
namespace {

constexpr double turn = 2 * std::numbers::pi;
constexpr double longest_context = 1e7;

double yarn_magnitude(double factor, double strength = 1) {
  return factor > 1 ? 1 + 0.1 * strength * std::log(factor) : 1;
}

/// The top level of a model's settings gives defaults for some of RoPE's, and overrides one.
Json settings_for(const Settings& model, const std::string& layer_type) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (model.is_set(key) && !model[key].is_object()) model.refuse(key, "an object");
  }
  const bool is_by_type = model.is_set("rope_local_base_freq");
  const bool is_local = is_by_type && layer_type == "sliding_attention";
  Json all = model["rope_parameters"];
  if (is_by_type && all.is_object()) all = all.value(layer_type, Json());
  if (!all.is_object()) all = Json::object();
  if (!model["rope_scaling"].empty() && !is_local) {
    if (!is_by_type) all.clear();
    all.update(model["rope_scaling"]);
  }
  if (!all.contains("rope_theta")) all["rope_theta"] = model.positive(is_local ? "rope_local_base_freq" : "rope_theta");
  if (model.is_set("partial_rotary_factor")) all.emplace("partial_rotary_factor", model["partial_rotary_factor"]);
  if (model.is_set("original_max_position_embeddings"))
    all["original_max_position_embeddings"] = model["original_max_position_embeddings"];
  return all;
}

class RopeReader {
 public:
  RopeReader(const Settings& model, const Settings& own) : model_(model), own_(own) {}

  Rope read(Int head_width) {
    std::string scaling = own_.text("rope_type", own_.text("type", "default"));
    if (model_.flag("yarn_is_longrope", false) && (scaling == "su" || scaling == "yarn")) scaling = "longrope";
    if (!model_.flag("rotates_part", false) && scaling != "proportional")
      own_.require_if_set("partial_rotary_factor", 1);
    const double share = own_.positive("partial_rotary_factor", 1);
    if (share > 1) own_.refuse("partial_rotary_factor", "at most 1");
    Int turning = static_cast<Int>(static_cast<double>(head_width) * share);
    if (model_.is_set("rotary_dim") && !own_.is_set("partial_rotary_factor"))
      turning = model_.count("rotary_dim", std::nullopt, head_width);
    // The pairs of a proportional RoPE span the whole head, though only some of them turn.
    const Int width = scaling == "proportional" ? head_width : turning;
    if (width == 0 || width % 2 != 0) fail("RoPE cannot rotate {} of {} channels in pairs", width, head_width);
    for (Int pair = 0; pair < width / 2; ++pair) {
      const double exponent = -2.0 * static_cast<double>(pair) / static_cast<double>(width);
      rope_.frequencies.push_back(pair < turning / 2 ? std::pow(own_.positive("rope_theta"), exponent) : 0);
    }
    rope_.is_interleaved = model_.flag("rope_interleave", false);
    stretch(scaling);
    if (model_.flag("grows_queries", false) && own_.is_set("llama_4_scaling_beta")) {
      rope_.query_growth = positive_or("llama_4_scaling_beta", 0);
      rope_.growth_period = old_context();
    }
    // The first four belong to other kinds of scaling. Text has one position on all of M-RoPE's axes.
    own_.ignore({"factor", "original_max_position_embeddings", "max_position_embeddings", "finetuned", "mrope_section",
                 "mrope_interleaved"});
    own_.refuse_unread();
    return rope_;
  }

 private:
  double positive_or(const char* key, double otherwise) const {
    return own_.is_set(key) && own_[key] != 0 ? own_.positive(key) : otherwise;
  }
  double new_context() const { return model_.positive("max_position_embeddings"); }
  double old_context() const { return own_.positive("original_max_position_embeddings", new_context()); }
  double factor() const { return positive_or("factor", new_context() / old_context()); }

  /// `kept` gives the share of each pair's frequency that is not divided by the factor.
  void slow_down(double by, const std::function<double(double pair, double frequency)>& kept) {
    for (double pair = 0; double& frequency : rope_.frequencies) {
      const double share = std::clamp(kept(pair++, frequency), 0.0, 1.0);
      frequency *= share + (1 - share) / by;
    }
  }

  void stretch(const std::string& scaling) {
    if (scaling == "linear" || scaling == "proportional") {
      slow_down(own_.positive("factor", scaling == "linear" ? std::nullopt : std::optional(1.0)),
                [](double, double) { return 0; });
    } else if (scaling == "llama3") {
      // Pairs that turned often within the old context stay as they are.
      const double low = own_.positive("low_freq_factor");
      const double high = own_.positive("high_freq_factor");
      slow_down(own_.positive("factor"),
                [&](double, double frequency) { return (old_context() * frequency / turn - low) / (high - low); });
    } else if (scaling == "yarn") {
      stretch_as_yarn();
    } else if (scaling == "longrope") {
      stretch_as_longrope();
    } else if (scaling != "default" && scaling != "dynamic") {
      // Dynamic scaling changes nothing within the trained context.
      own_.refuse(own_.is_set("rope_type") ? "rope_type" : "type",
                  "default, linear, llama3, yarn, longrope, proportional or dynamic");
    }
  }

  // Llama 3's idea, with the blend linear in the pair's number, and sharper attention.
  void stretch_as_yarn() {
    const auto pairs = static_cast<double>(rope_.frequencies.size());
    const auto pair_with = [&](double turns) {
      return pairs * std::log(old_context() / (turns * turn)) / std::log(own_.positive("rope_theta"));
    };
    const bool truncates = own_.flag("truncate", true);
    const double fast = pair_with(positive_or("beta_fast", 32));
    const double slow = pair_with(positive_or("beta_slow", 1));
    const double first = std::max(truncates ? std::floor(fast) : fast, 0.0);
    const double last = std::min(truncates ? std::ceil(slow) : slow, 2 * pairs - 1);
    slow_down(factor(),
              [&](double pair, double) { return 1 - (pair - first) / (last == first ? 1e-3 : last - first); });

    const double mscale = positive_or("mscale", 0);
    const double shared = yarn_magnitude(factor(), positive_or("mscale_all_dim", 0));
    const bool is_split = mscale > 0 && positive_or("mscale_all_dim", 0) > 0;
    rope_.magnitude = positive_or("attention_factor",
                                  is_split ? yarn_magnitude(factor(), mscale) / shared : yarn_magnitude(factor()));
    rope_.latent_sharpening = shared * shared;
    rope_.stretched_context = static_cast<Int>(std::min(old_context() * factor(), longest_context));
  }

  void stretch_as_longrope() {
    const auto divided_by = [&](const char* key) {
      const Json& divisors = own_[key];
      const auto is_positive = [](const Json& each) { return each.is_number() && each > 0; };
      if (!divisors.is_array() || divisors.size() != rope_.frequencies.size() ||
          !std::all_of(divisors.begin(), divisors.end(), is_positive))
        own_.refuse(key, fmt::format("{} positive numbers", rope_.frequencies.size()));
      std::vector<double> frequencies = rope_.frequencies;
      for (std::size_t i = 0; i < frequencies.size(); ++i) frequencies[i] /= divisors[i].get<double>();
      return frequencies;
    };
    rope_.long_frequencies = divided_by("long_factor");
    rope_.frequencies = divided_by("short_factor");
    rope_.short_context = static_cast<Int>(std::min(old_context(), longest_context));
    rope_.magnitude =
        positive_or("attention_factor", factor() > 1 ? std::sqrt(1 + std::log(factor()) / std::log(old_context())) : 1);
  }

  const Settings& model_;
  const Settings& own_;
  Rope rope_;
};

}  // namespace

Rope read_rope(const Settings& model, const std::string& layer_type, Int head_width) {
  const Json values = settings_for(model, layer_type);
  return RopeReader(model, model.part(values, "the settings of RoPE")).read(head_width);
}

}  // namespace ferrule::llm
