// Each record is its fields in order. Integers are variable-length, lists start with their size, and a string or an
// expression that has been written before is just its number.
#include "artifact/package.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>
#include <unordered_map>

#include "sym/atoms.hpp"

namespace ferrule::artifact {
namespace {

using namespace runtime;

struct Header {
  std::array<char, 12> magic{"FERRULEPLAN"};
  std::uint32_t version = format_version;
  std::uint64_t hash = 0;
};

// One list of fields serves both directions.
void fields(auto& io, ir::Type& x) { io(x.dtype, x.shape); }
void fields(auto& io, ir::Port& x) { io(x.name, x.type); }
void fields(auto& io, ir::Requirement& x) { io(x.nonnegative, x.message, x.source); }
void fields(auto& io, lir::Access& x) { io(x.buffer); }
void fields(auto& io, lir::Kernel& x) {
  io(x.kind, x.extents, x.outer_axes, x.buffers, x.streams, x.store.access, x.store.combine, x.symbols);
}
void fields(auto& io, lir::Buffer& x) { io(x.kind, x.position, x.dtype, x.elements); }
void fields(auto& io, lir::Step& x) { io(x.kernel, x.buffers, x.sizes, x.first_site, x.sources); }
void fields(auto& io, lir::Program& x) {
  io(x.inputs, x.outputs, x.requirements, x.buffers, x.kernels, x.steps, x.sites, x.copied_states, x.arena_alignment);
  std::vector<std::pair<int, int>> donors(x.donors.begin(), x.donors.end());
  io(donors);
  x.donors = {donors.begin(), donors.end()};
}
void fields(auto& io, std::pair<int, int>& x) { io(x.first, x.second); }
void fields(auto& io, Processor& x) { io(x.architecture, x.name, x.features); }
void fields(auto& io, CpuSchedule& x) {
  io(x.number, x.tasks, x.cycles_per_task, x.scratch_bytes, x.tasks_that_share, x.is_serial);
}
void fields(auto& io, GpuSchedule& x) {
  io(x.blocks, x.threads, x.shared_bytes, x.tiling.rows, x.tiling.columns, x.tiling.stages, x.blocks_per_core,
     x.uses_tensor_cores, x.cubin, x.ptx);
}
void fields(auto& io, Constant& x) {
  DType dtype = x.value.dtype();
  Ints shape = x.value.shape();
  io(dtype, shape, x.offset);
  x.value = Tensor(dtype, shape, nullptr);
}
void fields(auto& io, Stretch& x) { io(x.program, x.constants, x.on_cpu, x.on_gpu, x.preparation, x.prepared_from); }
void fields(auto& io, Stage::Result& x) { io(x.position, x.slot, x.type); }
void fields(auto& io, Stage& x) {
  io(x.code, x.reads, x.symbols, x.writes, x.op, x.source, x.operands, x.function, x.regions, x.carried, x.results,
     x.dead_after);
}
void fields(auto& io, Sequence& x) {
  io(x.ports, x.inputs, x.outputs, x.output_types, x.requirements, x.stages, x.is_direct);
}
void fields(auto& io, Param& x) { io(x.port, x.initial); }
void fields(auto& io, Plan& x) {
  io(x.processor, x.gpu_capability, x.inputs, x.outputs, x.states, x.params, x.hoists_params, x.donated_inputs,
     x.cases);
}
void fields(auto& io, Package& x) {
  io(x.metadata, x.constants.name, x.constants.id, x.constants.bytes, x.plans, x.objects, x.bitcode_hash);
}

/// `Derived` moves integers, strings and expressions, and everything else is made of those.
template <class Derived>
class Archive {
 public:
  template <class... Values>
  void operator()(Values&... values) {
    (move(values), ...);
  }

 private:
  template <class T>
  void move(T& value) {
    auto& derived = static_cast<Derived&>(*this);
    if constexpr (std::is_same_v<T, std::string> || std::is_same_v<T, Expr>) {
      derived.transfer(value);
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      auto number = static_cast<Int>(value);
      derived.transfer(number);
      value = static_cast<T>(number);
    } else {
      fields(*this, value);
    }
  }
  template <class T>
  void move(std::vector<T>& list) {
    std::size_t size = list.size();
    move(size);
    list.resize(size);
    for (T& item : list) move(item);
  }
  template <class T>
  void move(std::optional<T>& value) {
    bool exists = value.has_value();
    move(exists);
    if (exists) move(value ? *value : value.emplace());
  }
};

class Writer : public Archive<Writer> {
 public:
  std::string bytes;

  // The sign goes to the lowest bit, so that small numbers of either sign are short.
  void transfer(Int number) {
    auto bits = static_cast<std::uint64_t>(number) << 1 ^ static_cast<std::uint64_t>(number >> 63);
    for (; bits >= 128; bits >>= 7) bytes += static_cast<char>(bits | 128);
    bytes += static_cast<char>(bits);
  }
  void transfer(const std::string& text) {
    const auto [entry, is_new] = strings_.emplace(text, strings_.size());
    transfer(is_new ? -1 - std::ssize(text) : entry->second);
    if (is_new) bytes += text;
  }
  void transfer(Expr e) {
    if (expressions_.contains(e.identity())) return transfer(expressions_.at(e.identity()));
    transfer(-1 - std::ssize(e.terms()));
    for (const auto& [coefficient, factors] : e.terms()) {
      transfer(coefficient);
      transfer(std::ssize(factors));
      for (const sym::Atom* factor : factors) {
        sym::Atom atom = *factor;
        (*this)(atom.kind, atom.number, atom.name, atom.operands);
      }
    }
    expressions_.emplace(e.identity(), expressions_.size());
  }

 private:
  std::unordered_map<std::string, Int> strings_;
  std::unordered_map<const void*, Int> expressions_;
};

class Reader : public Archive<Reader> {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  void transfer(Int& number) {
    std::uint64_t bits = 0;
    for (int shift = 0, byte = 128; byte >= 128 && shift < 64; shift += 7) {
      byte = static_cast<unsigned char>(take(1).front());
      bits |= static_cast<std::uint64_t>(byte & 127) << shift;
    }
    number = static_cast<Int>(bits >> 1 ^ -(bits & 1));
  }
  void transfer(std::string& text) {
    const Int tag = integer();
    text = tag >= 0 ? strings_.at(tag) : strings_.emplace_back(take(-1 - tag));
  }
  void transfer(Expr& e) {
    const Int tag = integer();
    if (tag >= 0) {
      e = expressions_.at(tag);
      return;
    }
    std::vector<sym::Term> terms(-1 - tag);
    for (auto& [coefficient, factors] : terms) {
      coefficient = integer();
      for (Int count = integer(); count > 0; --count) {
        sym::Atom atom{};
        (*this)(atom.kind, atom.number, atom.name, atom.operands);
        factors.emplace_back(sym::make_atom(std::move(atom)).atom());
      }
    }
    e = expressions_.emplace_back(Expr::sum_of(std::move(terms)));
  }

 private:
  Int integer() {
    Int number = 0;
    transfer(number);
    return number;
  }
  std::string_view take(std::size_t count) {
    if (count > rest_.size()) fail<ArtifactError>("it is damaged: its plan ends early");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  std::string_view rest_;
  std::vector<std::string_view> strings_;
  Exprs expressions_;
};

}  // namespace

std::uint64_t hash_of(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string encode(const Package& package) {
  Writer writer;
  Package copy = package;
  writer(copy);
  const Header header{.hash = hash_of(writer.bytes)};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + writer.bytes;
}

Package decode(std::string_view bytes) {
  Header header{.magic = {}};
  if (bytes.size() >= sizeof header) std::memcpy(&header, bytes.data(), sizeof header);
  if (header.magic != Header().magic) fail<ArtifactError>("it is truncated, or is no artifact of Ferrule");
  if (header.version > format_version) {
    fail<ArtifactError>("it has format version {}, and this Ferrule reads up to {}. Upgrade Ferrule", header.version,
                        format_version);
  }
  bytes.remove_prefix(sizeof header);
  if (header.hash != hash_of(bytes)) fail<ArtifactError>("it is damaged: its plan does not match its checksum");
  Package package;
  Reader{bytes}(package);
  return package;
}

}  // namespace ferrule::artifact
