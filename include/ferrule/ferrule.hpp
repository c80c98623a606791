#pragma once

#include "ferrule/custom_op.hpp"
#include "ferrule/dtype.hpp"
#include "ferrule/error.hpp"
#include "ferrule/graph.hpp"
#include "ferrule/model.hpp"
#include "ferrule/nn.hpp"
#include "ferrule/ops.hpp"
#include "ferrule/options.hpp"
#include "ferrule/reflection.hpp"
#include "ferrule/report.hpp"
#include "ferrule/tensor.hpp"
#include "ferrule/verify.hpp"
