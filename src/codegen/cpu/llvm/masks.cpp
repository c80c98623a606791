#include "codegen/cpu/llvm/masks.hpp"

#include <llvm/Analysis/VectorUtils.h>
#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <bit>
#include <map>

namespace ferrule::cpu {
namespace {

/// It follows the mask's definition, and so is outside any loop that the mask is outside of.
llvm::Value* hidden(llvm::Instruction& mask) {
  llvm::IRBuilder<> builder(mask.getParent(), *mask.getInsertionPointAfterDef());
  // The instructions take their masks in vector registers anyway. One register holds the 32 lanes of the widest.
  const unsigned lanes = llvm::cast<llvm::FixedVectorType>(mask.getType())->getNumElements();
  const unsigned padded = std::max(std::bit_ceil(lanes), 4U);
  auto* const type = llvm::FixedVectorType::get(builder.getIntNTy(std::min(256 / padded, 32U)), padded);
  llvm::Value* const whole = builder.CreateShuffleVector(&mask, llvm::createSequentialMask(0, lanes, padded - lanes));
  auto* const nothing = llvm::InlineAsm::get(llvm::FunctionType::get(type, {type}, false), "", "=x,0", false);
  llvm::CallInst* const call = builder.CreateCall(nothing, {builder.CreateSExt(whole, type)});
  call->setDoesNotAccessMemory();
  return builder.CreateShuffleVector(builder.CreateIsNeg(call), llvm::createSequentialMask(0, lanes, 0));
}

}  // namespace

void hide_computed_masks(llvm::Module& module) {
  std::map<llvm::Instruction*, llvm::Value*> done;
  for (llvm::Function& function : module) {
    const llvm::Intrinsic::ID id = function.getIntrinsicID();
    if (id != llvm::Intrinsic::masked_load && id != llvm::Intrinsic::masked_store) continue;
    const unsigned position = id == llvm::Intrinsic::masked_load ? 2 : 3;
    for (llvm::User* call : function.users()) {
      auto* const mask = llvm::dyn_cast<llvm::Instruction>(call->getOperand(position));
      if (!mask || llvm::cast<llvm::FixedVectorType>(mask->getType())->getNumElements() == 1) continue;
      if (!done.contains(mask)) done[mask] = hidden(*mask);
      call->setOperand(position, done[mask]);
    }
  }
}

}  // namespace ferrule::cpu
