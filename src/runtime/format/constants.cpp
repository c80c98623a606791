#include "runtime/format/constants.hpp"

#include <algorithm>
#include <map>

#include "runtime/format/checksum.hpp"

namespace ferrule::runtime {
namespace {

// A cache line, which is also the widest access that a kernel makes.
constexpr Int weight_alignment = 64;

// A smaller file is read. Sharing its pages would save little, and its runs are too short to check it in each.
constexpr Int min_mapped_bytes = 4 << 20;

struct ConstantsHeader {
  std::array<char, 12> magic{"FERRULEDATA"};
  std::uint32_t version = 1;
  std::uint64_t id = 0;
  Int bytes = 0;
};

std::optional<ConstantsHeader> header_of(const File& file) {
  ConstantsHeader header;
  if (file.size() < sizeof header) return std::nullopt;
  file.read(0, &header, sizeof header);
  return header.magic == ConstantsHeader().magic ? std::optional(header) : std::nullopt;
}

/// The file with the link's id, or else whatever has its name.
std::optional<File> open_linked(const ConstantsLink& link, const FileSystem& system) {
  // The name is tried twice, since a save may rename the staged file in between.
  for (const std::string& name : {link.name, staged_name(link.name)}) {
    const std::optional<File> file = File::open(system, name);
    if (file && header_of(*file).value_or(ConstantsHeader()).id == link.id) return file;
  }
  return File::open(system, link.name);
}

void for_each_piece(const ConstantsLayout& layout, const std::function<void(std::string_view)>& visit) {
  const ConstantsHeader header{.id = layout.link.id, .bytes = layout.link.bytes};
  visit({reinterpret_cast<const char*>(&header), sizeof header});
  Int end = sizeof header;
  for (const auto& [value, offset] : layout.distinct) {
    visit(std::string(offset - end, '\0'));
    visit(raw_bytes(value));
    end = offset + static_cast<Int>(value.bytes());
  }
}

}  // namespace

ConstantsLayout lay_out_constants(std::span<Plan> plans, const std::string& artifact_name) {
  ConstantsLayout layout{.link = {.bytes = sizeof(ConstantsHeader)}};
  std::string contents = artifact_name;
  // Branches share weights, and targets share those that they do not pack differently.
  std::map<std::uint64_t, Constant> placed;
  const auto place = [&](Constant& constant) {
    const std::uint64_t hash = hash_of(raw_bytes(constant.value));
    contents += fmt::format(" {}", hash);
    if (placed.contains(hash) && raw_bytes(placed.at(hash).value) == raw_bytes(constant.value)) {
      constant.offset = placed.at(hash).offset;
      return;
    }
    constant.offset = round_up(layout.link.bytes, weight_alignment);
    layout.link.bytes = constant.offset + static_cast<Int>(constant.value.bytes());
    placed[hash] = layout.distinct.emplace_back(constant);
  };
  for (Plan& plan : plans) for_each_constant(plan, place);
  layout.link.id = hash_of(contents) | 1;
  RunningChecksum checksum;
  for_each_piece(layout, [&](std::string_view piece) { checksum.add(piece); });
  layout.link.checksum = checksum.value();
  return layout;
}

void write_constants(const ConstantsLayout& layout, const File& file) {
  for_each_piece(layout, [&](std::string_view piece) { file.write(piece); });
}

std::optional<std::uint64_t> constants_id(const FileSystem& system, const std::string& name) {
  const auto file = File::open(system, name);
  return file ? std::optional(header_of(*file).value_or(ConstantsHeader()).id) : std::nullopt;
}

File attach_constants(Plan& plan, const ConstantsLink& link, const FileSystem& system, int threads) {
  const auto file = open_linked(link, system);
  if (!file)
    fail<ArtifactError>("its constants file {}{} is missing. Put it there, or give the folder that has it",
                        system.prefix, link.name);
  const auto header = header_of(*file);
  if (!header) fail<ArtifactError>("{} is truncated, or is no constants file", file->label);
  if (header->id != link.id)
    fail<ArtifactError>("{} belongs to another artifact or to another version of this one, or is damaged", file->label);
  if (file->size() < static_cast<std::uint64_t>(link.bytes)) {
    fail<ArtifactError>("{} is truncated: it has {} of its {} bytes", file->label, file->size(), link.bytes);
  }
  std::shared_ptr<const void> owner = std::make_shared<File>(*file);
  const void* start = system.is_folder && link.bytes < min_mapped_bytes ? nullptr : file->map();
  if (!start || reinterpret_cast<std::uintptr_t>(start) % weight_alignment != 0) {
    const auto copy = allocate(link.bytes);
    file->read(0, copy.get(), link.bytes);
    owner = copy;
    start = copy.get();
  } else {
    // Once the weights have moved to a GPU, the file no longer matters.
    plan.check_constants = [mapped = std::weak_ptr(std::static_pointer_cast<const File>(owner))] {
      if (const auto in_use = mapped.lock()) in_use->check_unchanged();
    };
  }
  const std::string_view contents(static_cast<const char*>(start), link.bytes);
  if (link.checksum && checksum_of(contents, threads) != link.checksum)
    fail<ArtifactError>("{} is damaged: it does not match its checksum", file->label);
  for_each_constant(plan, [&](Constant& constant) {
    void* data = const_cast<char*>(contents.data()) + constant.offset;
    constant.value = Tensor(constant.value.dtype(), constant.value.shape(), data, owner);
  });
  return *file;
}

}  // namespace ferrule::runtime
