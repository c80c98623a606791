#include "runtime/format/package.hpp"

#include <cstring>

#include "runtime/format/archive.hpp"
#include "runtime/format/checksum.hpp"

// A record's function is found through its namespace, so none of these can be in an unnamed one.
// NOLINTBEGIN(misc-use-anonymous-namespace)
namespace ferrule::sym {

static void fields(runtime::Archive& archive, Port& x) { archive.fields(x.name, x.type.dtype, x.type.shape, x.sizes); }
static void fields(runtime::Archive& archive, Requirement& x) { archive.fields(x.nonnegative, x.message, x.source); }

}  // namespace ferrule::sym

namespace ferrule::runtime {
namespace {

struct Header {
  std::array<char, 12> magic{"FERRULEPLAN"};
  std::uint32_t version = format_version;
  std::uint64_t hash = 0;
};

/// Says its device first, so that a reader knows what to make.
struct TaggedCode {
  std::shared_ptr<Code>& code;

  void fields(Archive& archive) const {
    Device::Kind device = code ? code->device() : Device::Kind::cpu;
    archive.field(1, device);
    if (archive.is_reading()) code = empty_code(device);
    archive.field(2, *code);
  }
};

}  // namespace

static void fields(Archive& archive, Buffer& x) { archive.fields(x.kind, x.position, x.dtype, x.elements, x.is_late); }
static void fields(Archive& archive, Constant& x) {
  DType dtype = x.value.dtype();
  Ints shape = x.value.shape();
  archive.fields(dtype, shape, x.offset);
  if (archive.is_reading()) x.value = Tensor(dtype, shape, nullptr);
}
static void fields(Archive& archive, Kernel::Use& x) { archive.fields(x.loads, x.stores); }
static void fields(Archive& archive, Kernel& x) {
  TaggedCode code{x.code};
  archive.fields(x.kind, x.extents, x.outer_axes, x.uses, x.is_atomic, x.multiplications, x.multiplies, code);
}
static void fields(Archive& archive, Launch& x) {
  archive.fields(x.kernel, x.buffers, x.scalars, x.first_site, x.sources);
}
static void fields(Archive& archive, Block& x) { archive.fields(x.launches, x.requirements, x.late_symbols, x.locals); }
static void fields(Archive& archive, Operand& x) { archive.fields(x.buffer, x.shape, x.defined_axes); }
static void fields(Archive& archive, ScalarOperand& x) { archive.fields(x.buffer, x.value); }
static void fields(Archive& archive, Copy& x) { archive.fields(x.from, x.to); }
static void fields(Archive& archive, Call& x) { archive.fields(x.source, x.function, x.operands, x.result); }
static void fields(Archive& archive, Branch& x) { archive.fields(x.source, x.condition, x.then_steps, x.else_steps); }
static void fields(Archive& archive, Loop::Carried& x) { archive.fields(x.current, x.next); }
static void fields(Archive& archive, Loop::Collected& x) { archive.fields(x.piece, x.stack); }
static void fields(Archive& archive, Loop& x) {
  archive.fields(x.source, x.trips, x.starts, x.continues, x.iteration, x.body, x.carried, x.collected, x.is_uniform);
}
static void fields(Archive& archive, Step& x) { archive.fields(x.action, x.releases); }
static void fields(Archive& archive, Donation& x) { archive.fields(x.output, x.input); }
static void fields(Archive& archive, Program& x) {
  archive.fields(x.inputs, x.outputs, x.requirements, x.buffers, x.constants, x.kernels, x.steps, x.sites,
                 x.copied_states, x.donations, x.arena_alignment);
}
static void fields(Archive& archive, Processor& x) { archive.fields(x.architecture, x.name, x.features); }
static void fields(Archive& archive, Target& x) {
  archive.fields(x.device, x.name, x.processor, x.generation, x.is_portable);
}
static void fields(Archive& archive, Case& x) { archive.fields(x.program, x.preparation); }
static void fields(Archive& archive, Param& x) { archive.fields(x.port, x.initial); }
static void fields(Archive& archive, Plan& x) {
  archive.fields(x.target, x.inputs, x.outputs, x.states, x.params, x.hoists_params, x.donated_inputs, x.cases);
}
static void fields(Archive& archive, ConstantsLink& x) { archive.fields(x.name, x.id, x.bytes, x.checksum); }
static void fields(Archive& archive, Package& x) {
  archive.fields(x.metadata, x.constants, x.plans, x.objects, x.bitcode_hash);
}
// NOLINTEND(misc-use-anonymous-namespace)

std::string encode(Package& package) {
  Archive archive;
  fields(archive, package);
  const std::string content = archive.bytes();
  // The version takes part, so that damage to it cannot make this pass for an older format.
  const Header header{.hash = hash_of(content) + (format_version - 1)};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + content;
}

Envelope open_envelope(std::string_view bytes) {
  Header header{.magic = {}};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  if (header.magic != Header().magic) fail<ArtifactError>("it is truncated, or is no artifact of Ferrule");
  if (header.version > format_version) {
    fail<ArtifactError>("it has format version {}, and this Ferrule reads up to {}. Upgrade Ferrule", header.version,
                        format_version);
  }
  bytes.remove_prefix(sizeof header);
  if (header.hash != hash_of(bytes) + (header.version - 1))
    fail<ArtifactError>("it is damaged: its plan does not match its checksum");
  return {header.version, bytes};
}

Package decode(std::string_view content) {
  Archive archive(content);
  Package package;
  fields(archive, package);
  return package;
}

}  // namespace ferrule::runtime
