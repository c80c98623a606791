// Parses the command line and turns errors into exit statuses.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <limits>
#include <map>
#include <sstream>

#include "commands.hpp"
#include "ferrule/error.hpp"

namespace ferrule::cli {
namespace {

constexpr int failed_job = 1;
constexpr int wrong_call = 2;

/// The flags that every command takes.
struct CommonFlags {
  std::string model;
  std::string options_file;
  std::string constants_dir;
  std::map<std::string, std::string> options;
  bool json = false;
};

// The options that most calls need. The help lists them before the others.
constexpr std::array<std::string_view, 3> main_options{"device", "precision", "threads"};

/// Puts a command's footer, which holds its examples, right after its description.
class ExamplesFirst : public CLI::Formatter {
 public:
  std::string make_description(const CLI::App* app) const override {
    return Formatter::make_description(app) + (app->get_footer().empty() ? "" : "\n" + app->get_footer() + "\n\n");
  }
  std::string make_footer(const CLI::App*) const override { return ""; }
};

void set_examples(CLI::App& command, std::initializer_list<std::string> calls) {
  std::string text = calls.size() > 1 ? "Examples:" : "Example:";
  for (const std::string& call : calls) text += "\n  ferrule " + call;
  command.footer(text);
}

/// Flags win over the options file, which wins over the environment.
Call resolve(const CommonFlags& flags) {
  CompileOptions options = CompileOptions::from_env();
  if (!flags.options_file.empty()) {
    std::ifstream file(flags.options_file);
    if (!file) throw UsageError("cannot read " + flags.options_file);
    std::ostringstream text;
    text << file.rdbuf();
    try {
      options.apply_json(text.str());
    } catch (const OptionError& error) {
      throw OptionError(flags.options_file + ": " + error.what());
    }
  }
  Names flagged;
  for (const auto& [name, text] : flags.options) options.set(flagged.emplace_back(name), text);
  return {flags.model, options, flags.json, flags.constants_dir, flagged};
}

void add_option_flag(CLI::App& command, const OptionInfo& option, const std::string& group, CommonFlags& flags) {
  std::string flag = "--" + option.name;
  for (const std::string& alias : option.aliases) flag += ",--" + alias;
  if (option.name == "opt_level") flag += ",-O";
  if (option.name == "verbose") flag += ",-v";
  if (option.name == "output_mode") flag += ",--mode";
  std::ranges::replace(flag, '_', '-');
  const auto record = [&flags, name = option.name](const CLI::results_t& given) {
    flags.options[name] = given.back();
    return true;
  };
  CLI::Option* added = command.add_option(flag, record, option.help)->group(group)->take_last();
  if (option.is_switch) {
    added->expected(0);
  } else {
    added->type_name(option.type)->default_str(option.default_text);
  }
}

CLI::App* add_command(CLI::App& parent, const std::string& name, const std::string& help, CommonFlags& flags) {
  CLI::App* command = parent.add_subcommand(name, help);
  command->add_flag("--json", flags.json, "Print the result as JSON.");
  const auto is_main = [](const OptionInfo& option) { return std::ranges::count(main_options, option.name) > 0; };
  for (const OptionInfo& option : CompileOptions::table()) {
    if (is_main(option)) add_option_flag(*command, option, "Main compile options", flags);
  }
  const std::string others = "Other compile options, which most calls do not need";
  command->add_option("--options", flags.options_file, "Compile options as a JSON object. Flags override it.")
      ->check(CLI::ExistingFile)
      ->group(others);
  for (const OptionInfo& option : CompileOptions::table()) {
    if (!is_main(option)) add_option_flag(*command, option, others, flags);
  }
  return command;
}

CLI::App* add_model_command(CLI::App& parent, const std::string& name, const std::string& help, CommonFlags& flags) {
  CLI::App* command = add_command(parent, name, help, flags);
  command
      ->add_option("MODEL", flags.model,
                   "An ONNX file, StableHLO or MLIR text, graph text from `ferrule inspect`, or an artifact.")
      ->required();
  return command;
}

void add_input_flags(CLI::App& command, InputFlags& flags) {
  command
      .add_option("-i,--input", flags.files,
                  "An input, or several by their names. The others are random: normal floats, integers of 0 or 1.")
      ->type_name("NAME=FILE.npy|FILE.npz")
      ->allow_extra_args(false);
  command.add_option("--dim", flags.dims, "The size of a symbolic dimension in random inputs. The default is 1.")
      ->type_name("SYMBOL=SIZE")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--seed", flags.seed, "The seed of the random inputs.")->capture_default_str();
}

void add_bench_flags(CLI::App& command, BenchFlags& flags) {
  constexpr int most = std::numeric_limits<int>::max();
  command.add_option("--warmup", flags.warmup, "Untimed runs.")->check(CLI::Range(0, most, ""))->capture_default_str();
  CLI::Option* runs = command.add_option("--runs", flags.runs, "Timed runs.")->check(CLI::Range(1, most));
  command.add_option("--seconds", flags.seconds, "Time runs for this long instead.")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str()
      ->excludes(runs);
  command.add_flag("--profile", flags.profile, "Also time each kernel, and compare it with the machine's limits.");
  command.add_option("--trace", flags.trace, "Save the kernels' times as a JSON file that Perfetto opens.");
}

/// Has the options table refuse the first flag among `extras`, since it knows the closest name.
void explain_unknown_flag(const Names& extras) {
  const auto flag = std::ranges::find_if(extras, [](const std::string& extra) { return extra.starts_with("--"); });
  if (flag == extras.end()) return;
  std::string name = flag->substr(2, flag->find('=') - 2);
  std::ranges::replace(name, '-', '_');
  try {
    CompileOptions().to_json(name);
  } catch (const OptionError& error) {
    throw OptionError(*flag + ": " + error.what());
  }
}

int dispatch(int argc, char** argv) {
  CommonFlags common;
  InputFlags inputs;
  BenchFlags timing;
  std::string output_dir;
  InspectFlags view;
  Names passes;
  Names pipelines;

  CLI::App app("Compiles machine-learning models to native code and runs them.", "ferrule");
  app.formatter(std::make_shared<ExamplesFirst>());
  app.set_version_flag("--version", "ferrule " FERRULE_VERSION);

  CLI::App* run = add_model_command(app, "run", "Run a model once and show its outputs.", common);
  add_input_flags(*run, inputs);
  run->add_option("-o,--output-dir", output_dir, "Save each output here as NAME.npy.")->type_name("DIR");
  run->callback([&] { run_command(resolve(common), inputs, output_dir); });

  CLI::App* bench = add_model_command(app, "bench", "Measure a model's latency and memory.", common);
  add_input_flags(*bench, inputs);
  add_bench_flags(*bench, timing);
  bench->callback([&] { bench_command(resolve(common), inputs, timing); });

  std::string artifact;
  CLI::App* compile = add_model_command(app, "compile", "Save a model as an artifact.", common);
  compile->add_option("-o,--output", artifact, "A .bc or .so file.")->required()->type_name("FILE");
  compile->callback([&] { compile_command(resolve(common), artifact); });
  for (CLI::App* command : {run, bench, compile}) {
    command
        ->add_option("--constants-dir", common.constants_dir, "The folder of an artifact's constants, if not its own.")
        ->type_name("DIR");
  }

  CLI::App* verify =
      add_model_command(app, "verify", "Compare with the reference, and name the first node that differs.", common);
  add_input_flags(*verify, inputs);
  verify->callback([&] { verify_command(resolve(common), inputs); });

  CLI::App* inspect = add_model_command(app, "inspect", "Print a model at one stage of compilation.", common);
  CLI::Option* level =
      inspect->add_option("--level", view.level, "Named ops, primitives, kernels and buffers, or generated code.")
          ->check(CLI::IsMember({"hir", "mir", "lir", "code"}))
          ->capture_default_str();
  CLI::Option* html = inspect->add_option("--html", view.html, "Write one web page about all stages instead.")
                          ->type_name("FILE")
                          ->excludes(level);
  inspect->add_flag("--profile", view.profile, "Run the model, and put each kernel's time on the page.")->needs(html);
  add_input_flags(*inspect, inputs);
  inspect->callback([&] { inspect_command(resolve(common), inputs, view); });

  CLI::App* opt = add_model_command(app, "opt", "Run some passes or stages, and print the result.", common);
  opt->add_option("--passes", passes, "Just these passes, in this order.")->delimiter(',')->allow_extra_args(false);
  opt->add_option("--pipeline", pipelines, "Stages, as in onnx-to-mir or 'mir-to-llvm{opt-level=3}'.")
      ->allow_extra_args(false);
  opt->callback([&] { opt_command(resolve(common), passes, pipelines); });

  CLI::App* options = add_command(app, "options", "List every compile option with its value.", common);
  options->callback([&] { options_command(resolve(common)); });

  add_command(app, "devices", "List this machine's devices.", common)->callback([&] {
    devices_command(resolve(common));
  });

  CLI::App* cache = app.add_subcommand("cache", "Look after the cache of compiled kernels.")->require_subcommand(1);
  add_command(*cache, "stats", "Count its entries.", common)->callback([&] { cache_stats_command(resolve(common)); });
  add_command(*cache, "clear", "Remove its entries.", common)->callback([&] { cache_clear_command(resolve(common)); });

  set_examples(app, {"run model.onnx -i inputs.npz -o outputs", "bench model.onnx --dim batch=8 --profile",
                     "compile model.onnx -o model.so --precision f16 --device cuda", "COMMAND --help"});
  set_examples(*run, {"run model.onnx -i x=x.npy", "run model.onnx -i inputs.npz -o outputs --threads 4"});
  set_examples(*bench, {"bench model.onnx --dim batch=8 --profile"});
  set_examples(*compile, {"compile model.onnx -o model.so --precision f16 --device cuda"});
  set_examples(*verify, {"verify model.onnx -i inputs.npz --precision f16"});
  set_examples(*inspect, {"inspect model.onnx --html model.html --profile", "inspect model.onnx --level lir"});
  set_examples(*opt, {"opt model.onnx --passes decompose,simplify"});
  set_examples(*options, {"options --precision f16"});
  set_examples(*cache, {"cache stats", "cache clear"});

  // Requiring one command would hide a misspelt one behind "a subcommand is required".
  app.require_subcommand(0, 1);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ExtrasError& error) {
    explain_unknown_flag(app.remaining(true));
    app.exit(error);
    return wrong_call;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : wrong_call;
  }
  if (!app.get_subcommands().empty()) return 0;
  std::cerr << app.help();
  return wrong_call;
}

int fail(const char* message, int status) {
  std::cerr << "error: " << message << '\n';
  return status;
}

}  // namespace
}  // namespace ferrule::cli

int main(int argc, char** argv) {
  using namespace ferrule::cli;
  try {
    const int status = dispatch(argc, argv);
    return std::fflush(stdout) == 0 ? status : fail("cannot write to standard output", failed_job);
  } catch (const UsageError& error) {
    return fail(error.what(), wrong_call);
  } catch (const ferrule::OptionError& error) {
    return fail(error.what(), wrong_call);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", failed_job);
  } catch (const std::exception& error) {
    return fail(error.what(), failed_job);
  }
}
