#include "ferrule/verify.hpp"

#include <fmt/format.h>

#include "commands.hpp"
#include "feeds.hpp"
#include "ferrule/error.hpp"
#include "print.hpp"

namespace ferrule::cli {

void verify_command(const Call& call, const InputFlags& inputs) {
  const Feeds feeds = make_feeds(manifest_of(call.model, call.options), inputs, call.options);
  const Verification result = verify(call.model, feeds, call.options);
  if (call.json) {
    print_json({{"verdict", name_of(result.verdict)},
                {"node", result.node},
                {"error", result.error},
                {"tolerance", result.tolerance},
                {"message", result.message}});
  }
  if (result.verdict != Verdict::agrees) throw Error(result.message);
  if (!call.json) fmt::print("{}\n", result.message);
}

}  // namespace ferrule::cli
