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

  /// Of a stack: its number, and what each of its entries is like.
  struct Stack {
    std::uint32_t id = 0;
    std::vector<Lowered> entry;
  };
  std::shared_ptr<Stack> stack;
};

/// A program that is being lowered: a whole step, or one inside an op, such as the body of a loop.
struct Frame {
  const Program& program;
  std::vector<Lowered> values;
  std::vector<ValueId> reused;     ///< By value: the operand that it may be built over.
  kernels::Buffer::Region region;  ///< Where its results go.

  /// Lowers a program as part of the present op. It takes that program's inputs, and returns its outputs.
  std::function<std::vector<Lowered>(const Program&, std::vector<Lowered>)> lower_nested;
};

class Lowering {
 public:
  Lowering(Frame& own_frame, OpId id, kernels::Emitter& emitter)
      : op(own_frame.program.ops[id]), emit(emitter), frame(own_frame) {}

  /// Absent if the op has no such operand.
  [[nodiscard]] kernels::View optional(Slot slot) const;
  [[nodiscard]] kernels::View in(Slot slot) const;
  [[nodiscard]] const Lowered& operand(Slot slot) const;

  [[nodiscard]] kernels::Padded padded(Slot slot) const { return {in(slot), operand(slot).count}; }
  [[nodiscard]] std::vector<kernels::View> members(Slot slot) const;

  /// Whether result 0 is a padded vector.
  [[nodiscard]] bool pads() const { return !op.facts.lengths.empty(); }

  /// The contents of an operand that constants and shapes decide. Any other is refused.
  [[nodiscard]] std::vector<double> numbers(Slot slot) const;
  [[nodiscard]] double number(Slot slot) const;
  [[nodiscard]] kernels::Dims whole_numbers(Slot slot) const;
  [[nodiscard]] kernels::Index whole_number(Slot slot) const {
    return kernels::convert<kernels::Index>(number(slot));
  }

  /// An operand of one element, which need not be known beforehand.
  [[nodiscard]] kernels::Formula scalar(Slot slot) const;

  /// Allocates a result, once. It is absent if the op does not compute it.
  kernels::View out(Slot slot = 0);

  /// The same, for kernels that have read each element of the operands before they write that of the result.
  kernels::View out_in_place(Slot slot = 0);

  /// Allocates the members of a tuple. Those that the op does not compute are absent.
  std::vector<kernels::View> out_members(Slot slot = 0);

  /// Makes a result a view of something that exists.
  void set(Slot slot, const kernels::View& view);
  Lowered& result(Slot slot = 0) { return frame.values[result_id(slot)]; }
  [[nodiscard]] kernels::Dims result_shape(Slot slot = 0) const {
    return frame.program.sized_type_of(result_id(slot)).dims;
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
  [[nodiscard]] kernels::Dims integers(std::string_view name) const;  ///< One number is a list of one.
  [[nodiscard]] std::vector<double> reals(std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name, bool fallback = false) const {
    return op.get(name, fallback);
  }
  [[nodiscard]] std::string text(std::string_view name, const std::string& fallback = {}) const {
    return op.get(name, fallback);
  }

  /// 1 / sqrt(variance + the attribute `epsilon`), in scratch memory.
  kernels::View inverse_deviation(const kernels::View& variance, std::string_view epsilon);

  const Op& op;
  kernels::Emitter& emit;
  Frame& frame;
  bool takes_padding = false;  ///< Otherwise a padded operand is refused.

 private:
  [[nodiscard]] ValueId result_id(Slot slot) const;
};

// Short parameter types, for rules that fit on a line.
using C = Lowering&;
using kernels::F;

/// Rules for ops that compute each element of result 0 by a formula: of the call, or of operand 0.
LoweringRule elementwise(const std::function<kernels::Formula(Lowering&)>& formula);
LoweringRule unary(kernels::Formula (*formula)(F));
LoweringRule unary(kernels::Function function);

/// Both dialects spell top-k alike, but for its count and its axis.
void lower_top_k(Lowering& call, const kernels::View& count, kernels::Index axis);

/// Runs `record.lower`. Unless that sets the count of a padded result, it is that of the first padded
/// operand. If the op works in place and the rule does not, the result is copied back.
void lower_op(const OpRecord& record, Lowering& call);

/// For an op with an `exchange` fact.
void lower_exchange(Lowering& call, std::int64_t ranks);

}  // namespace graphopt
