#include "check/terms.hpp"

#include <algorithm>

#include "ir/ids.hpp"

namespace graphopt::check {
namespace {

std::uint32_t hash_of(const Term& term) {
  constexpr std::uint64_t kMultiplier = 0x9e3779b97f4a7c15;
  std::uint64_t hash = (std::uint64_t{term.label} << 8 | static_cast<std::uint8_t>(term.kind)) * kMultiplier;
  for (const TermId child : term.children) hash = ((hash >> 29) ^ hash ^ child) * kMultiplier;
  return static_cast<std::uint32_t>(hash >> 32);
}

bool is_same(const Term& a, const Term& b) {
  return a.kind == b.kind && a.label == b.label && std::ranges::equal(a.children, b.children);
}

}  // namespace

TermId Terms::make(Term::Kind kind, std::uint32_t label, std::span<const TermId> children) {
  if (2 * terms_.size() >= table_.size()) grow();
  Term term{kind, label, children};
  const std::uint32_t hash = hash_of(term);
  std::size_t at = hash & (table_.size() - 1);
  for (; table_[at].id != kNone; at = (at + 1) & (table_.size() - 1)) {
    if (table_[at].hash == hash && is_same(terms_[table_[at].id], term)) return meanings_[table_[at].id];
  }
  TermId* kept = std::pmr::polymorphic_allocator<TermId>(&children_).allocate(children.size());
  std::ranges::copy(children, kept);
  term.children = {kept, children.size()};
  table_[at] = {hash, static_cast<TermId>(terms_.size())};
  terms_.push_back(term);
  return meanings_.emplace_back(table_[at].id);
}

void Terms::grow() {
  std::vector<Entry> larger(std::max<std::size_t>(64, 4 * table_.size()), {0, kNone});
  for (const Entry entry : table_) {
    if (entry.id == kNone) continue;
    std::size_t at = entry.hash & (larger.size() - 1);
    while (larger[at].id != kNone) at = (at + 1) & (larger.size() - 1);
    larger[at] = entry;
  }
  table_ = std::move(larger);
}

std::uint32_t Terms::label_of(const std::string& text) {
  const auto [entry, is_new] = labels_.try_emplace(text, static_cast<std::uint32_t>(texts_.size()));
  if (is_new) texts_.push_back(&entry->first);
  return entry->second;
}

}  // namespace graphopt::check
