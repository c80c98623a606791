#pragma once

#include "ferrule/report.hpp"
#include "runtime/program.hpp"

namespace ferrule::compiler {

/// The value of a size if every symbol is 1.
Int nominal(Expr size);
/// What the launches read and write, each buffer counted whole, at nominal sizes.
Int bytes_moved(const runtime::Program& program);

/// Each is some lines of text.
std::string describe(const std::vector<MissedFusion>& missed);
std::string describe(const FusionReport& fusion);
std::string describe(const std::vector<DispatchInfo>& dispatch);
std::string describe(const std::vector<Finding>& findings);

}  // namespace ferrule::compiler
