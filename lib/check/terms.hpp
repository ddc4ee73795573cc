#pragma once

#include <algorithm>
#include <deque>
#include <memory_resource>
#include <span>
#include <string>

#include "support/id_set.hpp"

namespace graphopt::check {

using TermId = std::uint32_t;

/// A symbolic value. Two values are proved equal when they have the same term.
struct Term {
  enum class Kind : std::uint8_t {
    Atom,    ///< An input, a static shape, an absent operand, or an initial state. `label` is its text.
    Call,    ///< An op on its operands and on the tokens that it advances. `label` is its signature.
    Result,  ///< Of a call. `label` is the slot.
    Store,   ///< A version of a storage: a call that wrote its operand `label`, and the version before.
    Load,    ///< A value whose storage has been written since it was defined, and that storage's version.
    Tuple,
    ShapeOf,
    OnHost,
  };

  Kind kind = Kind::Atom;
  std::uint32_t label = 0;
  std::span<const TermId> children;
};

/// Hash consing: equal terms get one id. Whole terms are compared, so no hash collision can prove anything.
class Terms {
 public:
  TermId make(Term::Kind kind, std::uint32_t label, std::span<const TermId> children) {
    constexpr std::uint64_t kMultiplier = 0x9e3779b97f4a7c15;
    std::uint64_t hash = (std::uint64_t{label} << 8 | static_cast<std::uint8_t>(kind)) * kMultiplier;
    for (const TermId child : children) hash = ((hash >> 29) ^ hash ^ child) * kMultiplier;
    const auto is_same = [&](TermId id) {
      const Term& term = terms_[id];
      return term.kind == kind && term.label == label && std::ranges::equal(term.children, children);
    };
    const TermId id = term_ids_.insert(hash >> 32, is_same, size());
    if (id < size()) return id;
    TermId* copy = std::pmr::polymorphic_allocator<TermId>(&children_).allocate(children.size());
    std::ranges::copy(children, copy);
    terms_.push_back({kind, label, {copy, children.size()}});
    return id;
  }

  TermId atom(const std::string& text) { return make(Term::Kind::Atom, label_of(text), {}); }

  std::uint32_t label_of(const std::string& text) {
    const auto is_same = [&](std::uint32_t label) { return texts_[label] == text; };
    const auto next = static_cast<std::uint32_t>(texts_.size());
    const std::uint32_t label = labels_.insert(std::hash<std::string>()(text), is_same, next);
    if (label == next) texts_.push_back(text);
    return label;
  }

  const Term& operator[](TermId id) const { return terms_[id]; }
  [[nodiscard]] const std::string& text(std::uint32_t label) const { return texts_[label]; }
  [[nodiscard]] TermId size() const { return static_cast<TermId>(terms_.size()); }

 private:
  IdSet term_ids_;
  std::deque<Term> terms_;
  std::pmr::monotonic_buffer_resource children_;
  IdSet labels_;
  std::deque<std::string> texts_;
};

}  // namespace graphopt::check
