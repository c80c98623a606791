#include "codegen/vulkan/spirv.hpp"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/check.hpp"
#include "base/lists.hpp"

namespace ferrule::vulkan::spirv {
namespace {

constexpr Word magic_number = 0x07230203;
constexpr Word version_1_6 = 0x00010600;
constexpr std::size_t header_words = 5;

struct Spelling {
  std::string_view name;
  std::string_view operands;
};

std::string line_of(std::span<const Word> instruction) {
  static const std::map<Word, Spelling> spellings{
#define FERRULE_ROW(name, code, operands) {code, {#name, operands}},
      FERRULE_SPIRV_OPS(FERRULE_ROW)
#undef FERRULE_ROW
  };
  const auto [name, kinds] = spellings.at(instruction.front() & 0xffff);
  std::string result;
  std::string rest;
  for (std::size_t at = 1, number = 0; at < instruction.size(); ++at, ++number) {
    const char kind = kinds[std::min(number, kinds.size() - 1)];
    if (kind == 'r') {
      result = fmt::format("%{} =", instruction[at]);
    } else if (kind == 's') {
      const std::string_view text = reinterpret_cast<const char*>(&instruction[at]);
      rest += fmt::format(" \"{}\"", text);
      at += text.size() / sizeof(Word);
    } else {
      rest += fmt::format(" {}{}", kind == 'n' ? "" : "%", instruction[at]);
    }
  }
  return fmt::format("{:>8} Op{}{}\n", result, name, rest);
}

}  // namespace

void Module::add(Section section, Op op, const Operands& operands) {
  std::vector<Word>& words = sections_[static_cast<std::size_t>(section)];
  words.push_back(static_cast<Word>(operands.size() + 1) << 16 | static_cast<Word>(op));
  words.insert(words.end(), operands.begin(), operands.end());
}

Id Module::declare(Op op, const Operands& operands, Id type) {
  Id& id = declared_[joined({static_cast<Word>(op), type}, operands)];
  if (id != 0) return id;
  id = fresh_id();
  add(Section::globals, op, joined(type != 0 ? Operands{type, id} : Operands{id}, operands));
  return id;
}

bool Module::has(Capability capability) const { return std::ranges::count(capabilities_, capability) > 0; }

void Module::require(Capability capability) {
  if (has(capability)) return;
  capabilities_.push_back(capability);
  add(Section::capabilities, Op::Capability, {static_cast<Word>(capability)});
  if (capability == Capability::CooperativeMatrixKHR)
    add(Section::extensions, Op::Extension, words_of("SPV_KHR_cooperative_matrix"));
  if (capability == Capability::BFloat16TypeKHR) add(Section::extensions, Op::Extension, words_of("SPV_KHR_bfloat16"));
}

std::string Module::binary() const {
  std::vector<Word> words{magic_number, version_1_6, 0, next_id_, 0};
  for (const std::vector<Word>& section : sections_) words.insert(words.end(), section.begin(), section.end());
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(Word)};
}

Operands words_of(std::string_view text) {
  Operands words(text.size() / sizeof(Word) + 1);
  std::memcpy(words.data(), text.data(), text.size());
  return words;
}

std::string listing_of(const std::string& binary) {
  std::vector<Word> words(binary.size() / sizeof(Word));
  std::memcpy(words.data(), binary.data(), binary.size());
  std::string text;
  for (std::size_t at = header_words; at < words.size(); at += words[at] >> 16)
    text += line_of(std::span(words).subspan(at, words[at] >> 16));
  return text;
}

}  // namespace ferrule::vulkan::spirv
