#include "runtime/format/library.hpp"

#include <elf.h>

#include <cstring>
#include <vector>

#include "base/check.hpp"
#include "runtime/format/checksum.hpp"

namespace ferrule::runtime {
namespace {

struct Section {
  Elf64_Shdr header;
  std::string_view name;
  std::string_view bytes;
};

/// As much of the range as the file has.
std::string_view range_of(std::string_view file, std::size_t offset, std::size_t size = std::string_view::npos) {
  return file.substr(std::min(offset, file.size()), size);
}

/// Zeros if the file ends early.
template <class Record>
Record record_at(std::string_view file, std::size_t offset) {
  Record record{};
  const std::string_view bytes = range_of(file, offset, sizeof record);
  if (bytes.size() == sizeof record) std::memcpy(&record, bytes.data(), sizeof record);
  return record;
}

std::vector<Section> sections_of(std::string_view file) {
  const auto elf = record_at<Elf64_Ehdr>(file, 0);
  const auto header_of = [&](std::size_t i) {
    return record_at<Elf64_Shdr>(file, elf.e_shoff + i * sizeof(Elf64_Shdr));
  };
  const std::string_view names = range_of(file, header_of(elf.e_shstrndx).sh_offset);
  std::vector<Section> sections;
  for (std::size_t i = 0; i < elf.e_shnum; ++i) {
    const Elf64_Shdr header = header_of(i);
    const std::string_view name = range_of(names, header.sh_name);
    sections.push_back({header, name.substr(0, name.find('\0')), range_of(file, header.sh_offset, header.sh_size)});
  }
  return sections;
}

std::string_view section_named(std::string_view file, std::string_view name) {
  for (const Section& section : sections_of(file)) {
    if (section.name == name) return section.bytes;
  }
  return {};
}

/// It leaves out the tables of the dynamic linker, which tools such as patchelf rewrite.
std::uint64_t checksum_of_library(std::string_view file) {
  std::uint64_t sum = 0;
  for (const auto& [header, name, bytes] : sections_of(file)) {
    const bool is_content =
        header.sh_type == SHT_PROGBITS || header.sh_type == SHT_RELA || header.sh_type == SHT_X86_64_UNWIND;
    if (is_content && (header.sh_flags & SHF_ALLOC) != 0 && name != checksum_section) sum += hash_of(bytes);
  }
  return sum;
}

}  // namespace

std::optional<std::string_view> package_in_library(std::string_view file) {
  if (!file.starts_with(ELFMAG)) return std::nullopt;
  return section_named(file, package_section);
}

void seal_library(std::string& file) {
  const std::uint64_t sum = checksum_of_library(file);
  const std::string_view place = section_named(file, checksum_section);
  ensure(place.size() == sizeof sum, "a library has no room for its checksum");
  std::memcpy(&file[place.data() - file.data()], &sum, sizeof sum);
}

void check_library(std::string_view file) {
  const std::string_view stored = section_named(file, checksum_section);
  if (!stored.empty() && record_at<std::uint64_t>(stored, 0) != checksum_of_library(file))
    fail<ArtifactError>("it is damaged: its code does not match its checksum");
}

}  // namespace ferrule::runtime
