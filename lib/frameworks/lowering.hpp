#pragma once

// Lowering one op to the runtime's kernels.

#include "frameworks/op_table.hpp"
#include "kernels/layers.hpp"
#include "kernels/padding.hpp"

namespace graphopt {

/// A value of the program while it is being lowered.
struct Lowered {
  kernels::View view;
  kernels::View count;                         ///< Present if the view is a padded vector.
  std::vector<kernels::Padded> members;        ///< Of a tuple.
  std::optional<std::vector<double>> numbers;  ///< Its contents, if they are few and known beforehand.
};

class Lowering {
 public:
  /// `reused` gives, by value, the operand that it may be built over.
  Lowering(const Program& program, OpId id, kernels::Emitter& emitter, std::vector<Lowered>& values,
           const std::vector<ValueId>& reused)
      : op(program.ops[id]), emit(emitter), program_(program), values_(values), reused_(reused) {}

  /// Absent if the op has no such operand.
  [[nodiscard]] kernels::View optional(Slot slot) const;
  [[nodiscard]] kernels::View in(Slot slot) const;
  [[nodiscard]] const Lowered& operand(Slot slot) const;

  [[nodiscard]] kernels::Padded padded(Slot slot) const { return {in(slot), operand(slot).count}; }
  [[nodiscard]] std::vector<kernels::View> members(Slot slot) const;

  /// Whether result 0 is a padded vector.
  [[nodiscard]] bool pads() const { return !op.facts.lengths.empty(); }

  [[nodiscard]] const std::vector<double>& numbers(Slot slot) const;
  [[nodiscard]] double number(Slot slot) const;

  /// Allocates a result, once. It is absent if the op does not compute it.
  kernels::View out(Slot slot = 0);

  /// The same, for kernels that have read each element of the operands before they write that of the result.
  kernels::View out_in_place(Slot slot = 0);

  /// Allocates the members of result 0, a tuple.
  std::vector<kernels::View> out_members();

  /// Makes a result a view of something that exists.
  void set(Slot slot, const kernels::View& view);
  Lowered& result(Slot slot = 0) { return values_[result_id(slot)]; }
  [[nodiscard]] kernels::Dims result_shape(Slot slot = 0) const {
    return program_.sized_type_of(result_id(slot)).dims;
  }

  /// Result 0 is a vector or a scalar that is known beforehand.
  void set_numbers(const std::vector<double>& numbers);
  void set_integers(const Integers& integers) { set_numbers({integers.begin(), integers.end()}); }

  /// The saved generator state that it draws from, or an absent view.
  [[nodiscard]] kernels::View stream() const;

  /// Null if it is missing or null.
  [[nodiscard]] const AttributeValue* attribute(std::string_view name) const;
  [[nodiscard]] AttributeList items(std::string_view name) const;
  [[nodiscard]] double real(std::string_view name, std::optional<double> fallback = std::nullopt) const;
  [[nodiscard]] kernels::Index integer(std::string_view name,
                                       std::optional<kernels::Index> fallback = std::nullopt) const;
  [[nodiscard]] kernels::Dims integers(std::string_view name) const { return op.get(name, Integers()); }
  [[nodiscard]] bool flag(std::string_view name, bool fallback = false) const {
    return op.get(name, fallback);
  }
  [[nodiscard]] std::string text(std::string_view name, std::string fallback = {}) const {
    return op.get(name, std::move(fallback));
  }

  /// 1 / sqrt(variance + the attribute `epsilon`), in scratch memory.
  kernels::View inverse_deviation(const kernels::View& variance, std::string_view epsilon);

  const Op& op;
  kernels::Emitter& emit;
  bool takes_padding = false;  ///< Otherwise a padded operand is refused.

 private:
  [[nodiscard]] ValueId result_id(Slot slot) const;

  const Program& program_;
  std::vector<Lowered>& values_;
  const std::vector<ValueId>& reused_;
};

// Short parameter types, for rules that fit on a line.
using C = Lowering&;
using kernels::F;

/// Rules for ops that compute each element of result 0 by a formula: of the call, or of operand 0.
LoweringRule elementwise(const std::function<kernels::Formula(Lowering&)>& formula);
LoweringRule unary(kernels::Formula (*formula)(F));
LoweringRule unary(kernels::Function function);

/// Both dialects spell top-k alike, but for its count.
void lower_top_k(Lowering& call, const kernels::View& count);

/// Runs `record.lower`. Unless that sets the count of a padded result, it is that of the first padded
/// operand.
void lower_op(const OpRecord& record, Lowering& call);

/// For an op with an `exchange` fact.
void lower_exchange(Lowering& call, std::int64_t ranks);

}  // namespace graphopt
