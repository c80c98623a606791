// Works around a fault of LLVM 19 on AVX2. Where its code generator finds that a computed mask is false for a whole
// register, it may load that register unmasked, or end the process.
#pragma once

namespace llvm {
class Module;
}

namespace ferrule::cpu {

/// Passes each computed mask of a load or a store through empty assembly, so that nothing can be proved of it.
void hide_computed_masks(llvm::Module& module);

}  // namespace ferrule::cpu
