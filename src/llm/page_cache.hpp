// Which tokens each page of the caches holds, and who uses it.
//
// Pages form a tree of prefixes, whose edges are their tokens. Whole pages are shared as they are. A sequence that has
// only the start of one in common gets a copy, so it only ever writes to pages of its own.
#pragma once

#include "llm/engine.hpp"
#include "llm/slots.hpp"

namespace ferrule::llm {

struct Prefix {
  using Children = std::map<Tokens, std::unique_ptr<Prefix>>;

  Prefix* parent = nullptr;
  const Tokens* tokens = nullptr;  ///< Its key there. With less than a page, it has no children.
  Children children;
  /// Its page in each pool, and the recurrent state after its last token. All but the first may be null.
  std::array<Int, all_pools.size()> slots{};
};

/// The methods are as in `Engine`.
class PageCache {
 public:
  explicit PageCache(const Description& description);
  ~PageCache() { clear(); }
  PageCache(const PageCache&) = delete;
  PageCache& operator=(const PageCache&) = delete;

  Admission admit(Sequence& sequence, std::span<Sequence* const> others);
  bool is_long(const Sequence& sequence) const;
  bool reserve(Work& work);
  void advance(Sequence& sequence, Int count);
  void release(Sequence& sequence);
  void clear();
  Usage usage() const;

  /// The first page that the token at a position attends to.
  Int first_page(Pool pool, Int position) const;

 private:
  /// The last page of `path` may have only the start of its tokens in common.
  struct Match {
    std::vector<Prefix*> path;
    Int length = 0;
  };
  Match longest_match(const Sequence& sequence);
  void extend_within_page(Match& match, const Prefix& parent, std::span<const Int> rest) const;
  /// Shortens it until the pages of the window, and the recurrent state, are there too.
  void make_usable(Match& match) const;
  bool is_worth_waiting(const Sequence& sequence, Int matched, Sequence& other) const;
  /// Holds what a match has, and nothing more yet.
  void start_lease(Sequence& sequence, const Match& match);
  void end_lease(Sequence& sequence);

  bool has(Pool pool) const { return pools_[pool].size() > 0; }
  Int take(Pool pool);
  /// Makes the next page of a lease findable, with so many tokens.
  Prefix& publish(Sequence& sequence, Int count);
  /// Also the page that is not yet whole, and the recurrent state.
  void keep_all(Sequence& sequence);
  void erase(Prefix& prefix);

  const Description& description_;
  std::vector<Slots> pools_;
  /// For short sequences and for long ones.
  std::array<Prefix, 2> roots_;
};

}  // namespace ferrule::llm
