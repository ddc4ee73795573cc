#pragma once

#include <cstdint>
#include <deque>
#include <memory_resource>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace graphopt::check {

using TermId = std::uint32_t;

/// A symbolic value. Two values are proved equal when they have the same term.
struct Term {
  enum class Kind : std::uint8_t {
    Atom,     ///< An input, a static shape, an absent operand, or a starting state. `label` is its text.
    Call,     ///< An op on its operands and on the streams that it advances. `label` is its signature.
    Result,   ///< Of a call. `label` is the slot.
    Written,  ///< A storage after a call wrote its operand in slot `label`; then the storage before.
    Reread,   ///< A value whose storage has been written since it was defined; then that storage.
    Tuple,
    ShapeOf,
    OnHost,
  };

  Kind kind = Kind::Atom;
  std::uint32_t label = 0;
  std::span<const TermId> children;
};

/// Gives equal terms one id. It compares whole terms, so no hash collision can prove anything.
class Terms {
 public:
  TermId make(Term::Kind kind, std::uint32_t label, std::span<const TermId> children);
  TermId atom(const std::string& text) { return make(Term::Kind::Atom, label_of(text), {}); }
  std::uint32_t label_of(const std::string& text);

  /// From now on, making `term` gives `meaning`.
  void identify(TermId term, TermId meaning) { meanings_[term] = meaning; }

  const Term& operator[](TermId id) const { return terms_[id]; }
  [[nodiscard]] const std::string& text(std::uint32_t label) const { return *texts_[label]; }
  [[nodiscard]] std::size_t size() const { return terms_.size(); }

 private:
  struct Entry {
    std::uint32_t hash;
    TermId id;
  };
  void grow();

  std::vector<Entry> table_;  ///< Open addressing, as most of a proof's time goes into looking terms up.
  std::deque<Term> terms_;
  std::vector<TermId> meanings_;
  std::pmr::monotonic_buffer_resource children_;
  std::unordered_map<std::string, std::uint32_t> labels_;
  std::vector<const std::string*> texts_;
};

}  // namespace graphopt::check
