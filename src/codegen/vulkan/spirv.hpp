// Writes a SPIR-V module. Doing that directly takes microseconds, and leaves users no shader compiler to install.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ferrule::vulkan::spirv {

using Word = std::uint32_t;
using Id = Word;
using Operands = std::vector<Word>;

// The instructions in use: name, opcode and operands. `t` is the result's type, `r` the result, `i` an id, `n` a
// number and `s` a string. The last letter repeats.
// clang-format off
#define FERRULE_SPIRV_OPS(X) \
  X(Extension, 10, "s") X(ExtInstImport, 11, "rs") X(ExtInst, 12, "trini") X(MemoryModel, 14, "n") \
  X(EntryPoint, 15, "nisi") X(ExecutionMode, 16, "in") X(Capability, 17, "n") \
  X(TypeVoid, 19, "r") X(TypeBool, 20, "r") X(TypeInt, 21, "rn") X(TypeFloat, 22, "rn") X(TypeVector, 23, "rin") \
  X(TypeArray, 28, "ri") X(TypeStruct, 30, "ri") X(TypePointer, 32, "rni") X(TypeFunction, 33, "ri") \
  X(ConstantTrue, 41, "tr") X(ConstantFalse, 42, "tr") X(Constant, 43, "trn") X(ConstantComposite, 44, "tri") \
  X(Function, 54, "trni") X(FunctionEnd, 56, "n") X(Variable, 59, "trni") X(Load, 61, "trin") X(Store, 62, "iin") \
  X(AccessChain, 65, "tri") X(Decorate, 71, "in") X(MemberDecorate, 72, "in") \
  X(CompositeConstruct, 80, "tri") X(CompositeExtract, 81, "trin") \
  X(ConvertFToU, 109, "tri") X(ConvertFToS, 110, "tri") X(ConvertSToF, 111, "tri") X(ConvertUToF, 112, "tri") \
  X(UConvert, 113, "tri") X(SConvert, 114, "tri") X(FConvert, 115, "tri") X(ConvertUToPtr, 120, "tri") \
  X(Bitcast, 124, "tri") X(SNegate, 126, "tri") X(FNegate, 127, "tri") X(IAdd, 128, "tri") X(FAdd, 129, "tri") \
  X(ISub, 130, "tri") X(FSub, 131, "tri") X(IMul, 132, "tri") X(FMul, 133, "tri") X(UDiv, 134, "tri") \
  X(SDiv, 135, "tri") X(FDiv, 136, "tri") X(IsNan, 156, "tri") \
  X(LogicalNotEqual, 165, "tri") X(LogicalOr, 166, "tri") X(LogicalAnd, 167, "tri") \
  X(LogicalNot, 168, "tri") X(Select, 169, "tri") X(IEqual, 170, "tri") X(INotEqual, 171, "tri") \
  X(ULessThan, 176, "tri") X(SLessThan, 177, "tri") X(ULessThanEqual, 178, "tri") X(SLessThanEqual, 179, "tri") \
  X(FOrdEqual, 180, "tri") X(FUnordNotEqual, 183, "tri") X(FOrdLessThan, 184, "tri") \
  X(FOrdLessThanEqual, 188, "tri") X(ShiftRightLogical, 194, "tri") X(ShiftRightArithmetic, 195, "tri") \
  X(ShiftLeftLogical, 196, "tri") X(BitwiseOr, 197, "tri") X(BitwiseXor, 198, "tri") X(BitwiseAnd, 199, "tri") \
  X(Not, 200, "tri") X(BitReverse, 204, "tri") X(BitCount, 205, "tri") X(ControlBarrier, 224, "i") \
  X(AtomicLoad, 227, "tri") X(AtomicCompareExchange, 230, "tri") X(AtomicIAdd, 234, "tri") \
  X(LoopMerge, 246, "iin") X(SelectionMerge, 247, "in") X(Label, 248, "r") X(Branch, 249, "i") \
  X(BranchConditional, 250, "i") X(Return, 253, "n") \
  X(GroupNonUniformShuffle, 345, "tri") X(GroupNonUniformShuffleXor, 346, "tri") X(SUDot, 4452, "triin") \
  X(TypeCooperativeMatrixKHR, 4456, "ri") X(CooperativeMatrixLoadKHR, 4457, "triiini") \
  X(CooperativeMatrixStoreKHR, 4458, "iiiini") X(CooperativeMatrixMulAddKHR, 4459, "tri")
// clang-format on

enum class Op : std::uint16_t {
#define FERRULE_ENUMERATOR(name, code, operands) name = code,
  FERRULE_SPIRV_OPS(FERRULE_ENUMERATOR)
#undef FERRULE_ENUMERATOR
};

// The specification's other numbers, under its names.

enum class Capability : std::uint16_t {
  Shader = 1,
  Float16 = 9,
  Float64 = 10,
  Int64 = 11,
  Int64Atomics = 12,
  GroupNonUniform = 61,
  GroupNonUniformShuffle = 65,
  StorageBuffer16BitAccess = 4433,
  StorageBuffer8BitAccess = 4448,
  SignedZeroInfNanPreserve = 4466,
  RoundingModeRTE = 4467,
  BFloat16TypeKHR = 5116,
  BFloat16CooperativeMatrixKHR = 5118,
  VulkanMemoryModel = 5345,
  VulkanMemoryModelDeviceScope = 5346,
  PhysicalStorageBufferAddresses = 5347,
  DotProductInput4x8BitPacked = 6018,
  DotProduct = 6019,
  CooperativeMatrixKHR = 6022,
};

/// The instructions of GLSL.std.450.
enum class Glsl : std::uint8_t {
  RoundEven = 2,
  FAbs = 4,
  Floor = 8,
  Ceil = 9,
  Exp2 = 29,
  Sqrt = 31,
  UMin = 38,
  SMin = 39,
  UMax = 41,
  SMax = 42,
  Fma = 50,
  UnpackHalf2x16 = 62,
  FindILsb = 73,
  NMin = 79,
  NMax = 80,
};

namespace storage {
constexpr Word Input = 1, Workgroup = 4, Function = 7, PushConstant = 9, PhysicalStorageBuffer = 5349;
}
namespace scope {
constexpr Word Device = 1, Workgroup = 2, Subgroup = 3;
}
namespace decoration {
constexpr Word Block = 2, BuiltIn = 11, Offset = 35, NoContraction = 42;
}
namespace built_in {
constexpr Word NumWorkgroups = 24, WorkgroupId = 26, SubgroupId = 40, SubgroupLocalInvocationId = 41;
}
namespace access {
constexpr Word Aligned = 0x2, MakePointerAvailable = 0x8, MakePointerVisible = 0x10, NonPrivatePointer = 0x20;
}
namespace semantics {
constexpr Word Relaxed = 0, AcquireRelease = 0x8, UniformMemory = 0x40, WorkgroupMemory = 0x100;
}
namespace mode {
constexpr Word LocalSize = 17, SignedZeroInfNanPreserve = 4461, RoundingModeRTE = 4462;
}
namespace matrix {
constexpr Word A = 0, B = 1, Accumulator = 2;
constexpr Word RowMajor = 0, ColumnMajor = 1;
}  // namespace matrix
constexpr Word PhysicalStorageBuffer64 = 5348, VulkanMemoryModel = 3, GLCompute = 5, DontUnroll = 2,
               PackedVectorFormat4x8Bit = 0, BFloat16KHR = 0;

/// In the order that a module must have them. `locals` opens the one function, and has its variables.
enum class Section : std::uint8_t { capabilities, extensions, preamble, decorations, globals, locals, code };

class Module {
 public:
  Id fresh_id() { return next_id_++; }
  void add(Section section, Op op, const Operands& operands);
  /// A type, or with `type` a constant. Equal ones get one id.
  Id declare(Op op, const Operands& operands, Id type = 0);
  void require(Capability capability);
  bool has(Capability capability) const;

  std::string binary() const;

 private:
  Id next_id_ = 1;
  std::array<std::vector<Word>, static_cast<std::size_t>(Section::code) + 1> sections_;
  std::map<Operands, Id> declared_;
  std::vector<Capability> capabilities_;
};

/// A string as an instruction holds it.
Operands words_of(std::string_view text);
/// One line for each instruction of a binary module.
std::string listing_of(const std::string& binary);

}  // namespace ferrule::vulkan::spirv
