#include "llm/page_cache.hpp"

#include <algorithm>

namespace ferrule::llm {
namespace {

// Fewer tokens are computed sooner than they are copied or waited for.
constexpr Int least_worth_reusing = 4;

Int common_length(std::span<const Int> a, std::span<const Int> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

/// The last token is always run, since its logits are not kept.
std::span<const Int> reusable_tokens(const Sequence& sequence) {
  return std::span(sequence.tokens).first(sequence.job->logits ? 0 : sequence.tokens.size() - 1);
}

Int whole_pages(Int tokens) { return tokens / page_size * page_size; }

}  // namespace

PageCache::PageCache(const Description& description) : description_(description) {
  for (const Int count : description.capacity.slots) pools_.emplace_back(count);
}

bool PageCache::is_long(const Sequence& sequence) const {
  return description_.short_context > 0 && std::ssize(sequence.tokens) > description_.short_context;
}

Int PageCache::first_page(Pool pool, Int position) const {
  return pool == window_pool ? std::max<Int>(position + 1 - description_.capacity.window, 0) / page_size : 0;
}

PageCache::Match PageCache::longest_match(const Sequence& sequence) {
  Match match;
  const Prefix* parent = &roots_[is_long(sequence) ? 1 : 0];
  std::span rest = reusable_tokens(sequence);
  for (; std::ssize(rest) >= page_size; rest = rest.subspan(page_size)) {
    const auto child = parent->children.find(Tokens(rest.begin(), rest.begin() + page_size));
    if (child == parent->children.end()) break;
    parent = match.path.emplace_back(child->second.get());
    match.length += page_size;
  }
  extend_within_page(match, *parent, rest.first(std::min(std::ssize(rest), page_size)));
  return match;
}

void PageCache::extend_within_page(Match& match, const Prefix& parent, std::span<const Int> rest) const {
  Prefix* best = nullptr;
  Int most = 0;
  const auto consider = [&](Prefix::Children::const_iterator child) {
    if (child == parent.children.end() || common_length(child->first, rest) <= most) return;
    best = child->second.get();
    most = common_length(child->first, rest);
  };
  if (has(state_pool)) {
    // A recurrent state cannot go back, so all of a page must match.
    for (Tokens start(rest.begin(), rest.end()); !start.empty() && best == nullptr; start.pop_back())
      consider(parent.children.find(start));
  } else {
    const auto after = parent.children.lower_bound(Tokens(rest.begin(), rest.end()));
    consider(after);
    if (after != parent.children.begin()) consider(std::prev(after));
  }
  if (most < (has(state_pool) ? 1 : least_worth_reusing)) return;
  match.path.push_back(best);
  match.length += most;
}

void PageCache::make_usable(Match& match) const {
  const auto is_usable = [&] {
    if (has(state_pool) && match.path.back()->slots[state_pool] == null_slot) return false;
    const auto has_page = [](const Prefix* prefix) { return prefix->slots[window_pool] != null_slot; };
    return !has(window_pool) ||
           std::all_of(match.path.begin() + first_page(window_pool, match.length), match.path.end(), has_page);
  };
  while (!match.path.empty() && !is_usable()) {
    match.path.pop_back();
    match.length = std::ssize(match.path) * page_size;
  }
}

bool PageCache::is_worth_waiting(const Sequence& sequence, Int matched, Sequence& other) const {
  if (!other.is_in_prompt() || other.lease.is_long != is_long(sequence)) return false;
  const Int common = std::min(common_length(reusable_tokens(sequence), other.tokens), other.prompt_size);
  if (!has(state_pool))
    return common >= matched + least_worth_reusing && other.computed < pages_for(common) * page_size;
  // A segment that is cut short changes the order of some sums, which no other caller's prompt should do.
  const Int shared = other.job == sequence.job && common >= least_worth_reusing ? common : whole_pages(common);
  if (shared <= std::max(matched, other.computed)) return false;
  other.lease.snapshots.insert(shared);
  return true;
}

void PageCache::start_lease(Sequence& sequence, const Match& match) {
  Lease& lease = sequence.lease = {.published = match.length / page_size, .is_long = is_long(sequence)};
  lease.prefix = lease.published > 0 ? match.path[lease.published - 1] : &roots_[lease.is_long ? 1 : 0];
  for (const Pool pool : page_pools) {
    for (Int page = 0; page < std::ssize(match.path) && has(pool); ++page) {
      const Int slot = page < first_page(pool, match.length) ? null_slot : match.path[page]->slots[pool];
      pools_[pool].hold(slot);
      (page < lease.published ? lease.pages[pool].emplace_back() : lease.sources[pool]) = slot;
    }
  }
  if (!match.path.empty()) pools_[state_pool].hold(lease.state = match.path.back()->slots[state_pool]);
  sequence.computed = match.length;
}

Admission PageCache::admit(Sequence& sequence, std::span<Sequence* const> others) {
  Match match = longest_match(sequence);
  const Int known = match.length;
  make_usable(match);
  if (std::ranges::any_of(others, [&](Sequence* other) { return is_worth_waiting(sequence, match.length, *other); }))
    return Admission::later;

  start_lease(sequence, match);
  Lease& lease = sequence.lease;
  // Each of the others should be able to start a page, or this one would soon be put off again.
  const Int fresh = pages_for(std::ssize(sequence.tokens)) - lease.published;
  const Int in_window = std::min(
      fresh, pages_for(description_.capacity.window) + 1 - (lease.published - first_page(window_pool, match.length)));
  const auto has_room = [&](Pool pool, Int needed) {
    return !has(pool) || pools_[pool].available() >= std::max<Int>(needed, 1) + std::ssize(others);
  };
  if (!has_room(full_pool, fresh) || !has_room(window_pool, in_window) ||
      (has(state_pool) && pools_[state_pool].available() == 0)) {
    end_lease(sequence);
    return Admission::no_room;
  }
  for (Int page = 0; page < fresh; ++page) lease.pages[full_pool].push_back(take(full_pool));
  // Others may part from it where it parts from those before. A chat's next turn may spell this one's reply otherwise.
  lease.snapshots = {whole_pages(known), whole_pages(sequence.prompt_size - 1)};
  return Admission::admitted;
}

Int PageCache::take(Pool pool) {
  if (Prefix* prefix = pools_[pool].next_to_evict(); prefix != nullptr && pool == full_pool) {
    erase(*prefix);
  } else if (prefix != nullptr) {
    pools_[pool].keep_for(std::exchange(prefix->slots[pool], null_slot), nullptr);
  }
  return pools_[pool].take();
}

bool PageCache::reserve(Work& work) {
  Sequence& sequence = *work.sequence;
  Lease& lease = sequence.lease;
  const Int drafts = work.checks_draft ? 1 : 0;
  for (const Pool pool : page_pools) {
    if (!has(pool)) continue;
    Ints& pages = lease.pages[pool];
    while (std::ssize(pages) < pages_for(work.end() + drafts) && pools_[pool].available() > 0)
      pages.push_back(take(pool));
    work.count = std::min(work.count, std::ssize(pages) * page_size - sequence.computed - drafts);
    if (work.count < 1) return false;
  }
  if (!has(state_pool)) return true;
  if (pools_[state_pool].available() < drafts + (lease.shares_state ? 1 : 0)) return false;
  if (!lease.shares_state) pools_[state_pool].hold(lease.state);
  lease.next_states = {lease.shares_state ? take(state_pool) : lease.state};
  if (work.checks_draft) lease.next_states.push_back(take(state_pool));
  return true;
}

Prefix& PageCache::publish(Sequence& sequence, Int count) {
  Lease& lease = sequence.lease;
  Int& page = lease.pages[full_pool][lease.published];
  // It may have been published with fewer tokens.
  if (Prefix* shorter = pools_[full_pool].prefix_of(page)) erase(*shorter);
  const auto first = sequence.tokens.begin() + lease.published * page_size;
  const auto [entry, is_new] = lease.prefix->children.try_emplace(Tokens(first, first + count));
  if (is_new) entry->second = std::make_unique<Prefix>(Prefix{.parent = lease.prefix, .tokens = &entry->first});
  Prefix& prefix = *entry->second;
  for (const Pool pool : page_pools) {
    if (has(pool) && prefix.slots[pool] == null_slot)
      pools_[pool].keep_for(prefix.slots[pool] = lease.pages[pool][lease.published], &prefix);
  }
  if (count < page_size) return prefix;
  // A sequence holds every page on its path, so one that another has computed too takes the place of its own.
  pools_[full_pool].hold(prefix.slots[full_pool]);
  pools_[full_pool].drop(std::exchange(page, prefix.slots[full_pool]));
  lease.prefix = &prefix;
  ++lease.published;
  return prefix;
}

void PageCache::keep_all(Sequence& sequence) {
  Lease& lease = sequence.lease;
  const Int rest = sequence.computed % page_size;
  Prefix& prefix = rest > 0 ? publish(sequence, rest) : *lease.prefix;
  if (lease.shares_state || prefix.slots[state_pool] != null_slot) return;
  pools_[state_pool].keep_for(prefix.slots[state_pool] = lease.state, &prefix);
  lease.shares_state = true;
}

void PageCache::advance(Sequence& sequence, Int count) {
  Lease& lease = sequence.lease;
  const Int before = std::exchange(sequence.computed, sequence.computed + count);
  for (const Pool pool : page_pools) pools_[pool].drop(std::exchange(lease.sources[pool], null_slot));
  if (has(state_pool)) {
    std::swap(lease.state, lease.next_states[std::min(count, std::ssize(lease.next_states)) - 1]);
    for (const Int slot : std::exchange(lease.next_states, {})) pools_[state_pool].drop(slot);
    lease.shares_state = false;
  }
  while ((lease.published + 1) * page_size <= sequence.computed) publish(sequence, page_size);
  if (has(state_pool) ? lease.snapshots.contains(sequence.computed) : sequence.computed == sequence.prompt_size)
    keep_all(sequence);
  for (Int page = first_page(window_pool, before);
       has(window_pool) && page < first_page(window_pool, sequence.computed); ++page)
    pools_[window_pool].drop(std::exchange(lease.pages[window_pool][page], null_slot));
}

void PageCache::release(Sequence& sequence) {
  if (sequence.computed > 0 && sequence.lease.sources[full_pool] == null_slot) keep_all(sequence);
  end_lease(sequence);
}

// The last pages go first, so that they are also the first to be evicted.
void PageCache::end_lease(Sequence& sequence) {
  const Lease lease = std::exchange(sequence.lease, {});
  for (const Pool pool : page_pools) {
    pools_[pool].drop(lease.sources[pool]);
    std::for_each(lease.pages[pool].rbegin(), lease.pages[pool].rend(), [&](Int slot) { pools_[pool].drop(slot); });
  }
  pools_[state_pool].drop(lease.state);
  for (const Int slot : lease.next_states) pools_[state_pool].drop(slot);
  sequence.computed = 0;
}

// With a list and not by recursion, since a path may be very long.
void PageCache::erase(Prefix& prefix) {
  std::vector<std::unique_ptr<Prefix>> doomed;
  doomed.push_back(std::move(prefix.parent->children.extract(*prefix.tokens).mapped()));
  while (!doomed.empty()) {
    const std::unique_ptr<Prefix> next = std::move(doomed.back());
    doomed.pop_back();
    for (const Pool pool : all_pools) pools_[pool].keep_for(next->slots[pool], nullptr);
    for (auto& [tokens, child] : next->children) doomed.push_back(std::move(child));
  }
}

void PageCache::clear() {
  for (Prefix& root : roots_) {
    while (!root.children.empty()) erase(*root.children.begin()->second);
  }
}

Usage PageCache::usage() const {
  Usage usage;
  for (const Slots& pool : pools_) {
    usage.pages += pool.size();
    usage.used_pages += pool.size() - pool.available();
  }
  return usage;
}

}  // namespace ferrule::llm
