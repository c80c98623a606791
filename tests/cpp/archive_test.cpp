// The file format's tagged fields, and its checksums.
#include "runtime/format/archive.hpp"

#include <gtest/gtest.h>

#include "ferrule/error.hpp"
#include "runtime/format/checksum.hpp"

namespace ferrule::runtime {
namespace {

struct Older {
  std::string name;
  Exprs shape;

  void fields(Archive& archive) { archive.fields(name, shape); }
};

struct Newer {
  std::string name;
  Exprs shape;
  std::vector<Older> parts;
  int count = 7;
  std::optional<Int> limit;

  void fields(Archive& archive) { archive.fields(name, shape, parts, count, limit); }
};

/// Writes two records, and reads them as another type.
template <class To, class From>
std::vector<To> reread(From record) {
  std::vector<From> written{record, record};
  Archive writer;
  writer.fields(written);
  const std::string bytes = writer.bytes();
  std::vector<To> read;
  Archive(bytes).fields(read);
  return read;
}

const Expr n = sym::symbol("n");
const Exprs shape{sym::max(n - 3, 0) * 2, sym::mod(n, 5), INT64_MIN};

TEST(Archive, GivesBackWhatItWasGiven) {
  const Newer read = reread<Newer>(Newer{"x", shape, {{"part", {n}}}, -1, 0}).back();
  EXPECT_EQ(std::tuple(read.name, read.shape, read.count, read.limit), std::tuple("x", shape, -1, 0));
  EXPECT_EQ(read.parts.at(0).shape, Exprs{n});
}

TEST(Archive, AReaderSkipsFieldsThatItDoesNotKnow) {
  const Older read = reread<Older>(Newer{"x", shape, {{"only here", {n + 1}}}, 3, 4}).back();
  EXPECT_EQ(std::tuple(read.name, read.shape), std::tuple("x", shape));
}

TEST(Archive, AFieldThatIsNotThereKeepsItsDefault) {
  const Newer read = reread<Newer>(Older{"x", shape}).back();
  EXPECT_EQ(std::tuple(read.name, read.count, read.limit), std::tuple("x", 7, std::nullopt));
}

TEST(Archive, AnUnknownAlternativeIsRefused) {
  EXPECT_EQ(std::get<Int>(reread<std::variant<Int>>(std::variant<Int, std::string>(4)).back()), 4);
  EXPECT_THROW(reread<std::variant<Int>>(std::variant<Int, std::string>("new")), ArtifactError);
}

TEST(Checksum, IsTheSameInPiecesAndInParallelAndSeesEveryByte) {
  for (const std::size_t size : {0, 5, 1 << 20, (5 << 20) + 3}) {
    std::string bytes(size, 'a');
    RunningChecksum running;
    for (std::size_t done = 0; done < size; done += 700'001) running.add(std::string_view(bytes).substr(done, 700'001));
    EXPECT_EQ(running.value(), checksum_of(bytes, 1));
    EXPECT_EQ(running.value(), checksum_of(bytes, 3));
    if (size == 0) continue;
    bytes.back() = 'b';
    EXPECT_NE(running.value(), checksum_of(bytes, 3));
  }
}

}  // namespace
}  // namespace ferrule::runtime
