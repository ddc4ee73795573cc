#include "check/terms.hpp"

namespace graphopt::check {

std::size_t Terms::Hash::operator()(const Term& term) const {
  constexpr std::uint64_t kMultiplier = 0x9e3779b97f4a7c15;
  std::uint64_t hash = (std::uint64_t{term.label} << 8 | static_cast<std::uint8_t>(term.kind)) * kMultiplier;
  for (const TermId child : term.children) hash = ((hash >> 29) ^ hash ^ child) * kMultiplier;
  return hash;
}

TermId Terms::make(Term::Kind kind, std::uint32_t label, std::vector<TermId> children) {
  const auto [entry, is_new] =
      ids_.try_emplace({kind, label, std::move(children)}, static_cast<TermId>(terms_.size()));
  if (is_new) terms_.push_back(&entry->first);
  return entry->second;
}

std::uint32_t Terms::label_of(const std::string& text) {
  const auto [entry, is_new] = labels_.try_emplace(text, static_cast<std::uint32_t>(texts_.size()));
  if (is_new) texts_.push_back(&entry->first);
  return entry->second;
}

void Terms::identify(TermId term, TermId meaning) { ids_.at(*terms_[term]) = meaning; }

}  // namespace graphopt::check
