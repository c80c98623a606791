// A product's depth may have several axes, as a convolution's has. A GPU walks it as one.
#pragma once

#include "graph/graph.hpp"
#include "kernel/phases.hpp"

namespace ferrule::gpu {

inline Expr depth_of(const lir::Kernel& product) { return sym::product(product.inner_extents()); }

/// The product with one coordinate for its depth, which counts pieces of so many terms.
struct FlatDepth {
  Expr k;
  lir::Vectorized body;

  FlatDepth(const lir::Kernel& kernel, Int piece)
      : k(sym::coordinate(lir::Product::depth_axis, sym::floor_div(depth_of(kernel), piece))),
        body(lir::vectorize(substituted(kernel, sym::at(ir::joined(ir::coordinates_of(kernel.outer_extents()),
                                                                   ir::unflatten(k * piece, kernel.inner_extents())))),
                            std::nullopt, 1)) {}
  const lir::Product& product() const { return body.kernel.as<lir::Product>(); }
};

}  // namespace ferrule::gpu
