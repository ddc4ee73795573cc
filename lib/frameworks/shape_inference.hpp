#pragma once

// Symbolic shape inference: one pass over the ops, each by the rules of its record.
//
// Programs compute shapes with ordinary ops, so the contents of small tensors are followed too. A rule may
// throw for an op that it cannot make sense of, and that op's results are then unknown.

#include <memory>

#include "frameworks/op_table.hpp"
#include "ir/size.hpp"

namespace graphopt {

/// What is known of one value.
struct Inferred {
  /// On which a loop or a branch leaves tensors for its gradient.
  struct Stack {
    std::vector<Inferred> entry;  ///< What holds for all entries.
    double bytes = 0;
  };

  Sizes dims;  ///< An opaque value has one, which is its size in bytes.
  std::vector<Inferred> members;
  std::shared_ptr<Stack> stack;
  bool owns_stack = false;  ///< The stack's bytes are counted as this value's.

  /// In row-major order. They hold while `writes`, which all aliases share, is still `writes_seen`.
  std::optional<Sizes> contents;
  std::shared_ptr<std::int64_t> writes = std::make_shared<std::int64_t>();
  std::int64_t writes_seen = 0;

  [[nodiscard]] const Sizes* known_contents() const {
    return contents && *writes == writes_seen ? &*contents : nullptr;
  }
};

Inferred either(const Inferred& a, const Inferred& b);

/// With each length of 1 made dynamic that has been found to vary.
Type with_true_ones(Type type, const Inferred& value);

/// The most that a value of this type takes. It may be infinite.
double most_bytes(const Type& type, const Inferred& value);

/// What the runs of all blocks in a program share.
struct Nesting {
  std::int64_t ops_left = 200'000;  ///< Loops are followed turn by turn until these are used up.
  double repeats = 1;               ///< How often the present run of a block stands for.
  int depth = 0;
};

/// An op as its shape rule sees it. Operands and results go by position, or by their names in the signature.
class ShapeCall : public OpContext {
 public:
  ShapeCall(const OpContext& context, const std::vector<Inferred>& values, Nesting& shared)
      : OpContext(context), nesting(shared), values_(values) {}

  [[nodiscard]] Slot slot(std::string_view operand) const;
  [[nodiscard]] bool has(Slot operand) const;
  [[nodiscard]] const Inferred& in(Slot operand) const;
  [[nodiscard]] const Inferred& of(ValueId value) const { return values_.at(value); }
  [[nodiscard]] const Sizes& shape(Slot operand) const { return in(operand).dims; }
  [[nodiscard]] const Sizes& shape(std::string_view operand) const { return shape(slot(operand)); }

  /// The contents of a small tensor, or of a tuple of them. Any may be unknown.
  [[nodiscard]] Sizes numbers(Slot operand) const;
  [[nodiscard]] Size number(Slot operand) const { return numbers(operand).at(0); }

  /// An operand's contents if the op has that operand, and else the attribute of that name.
  [[nodiscard]] Sizes setting(std::string_view name) const;

  /// The same, where they have to be known.
  [[nodiscard]] Integers integers(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name) const { return integers(name).at(0); }
  [[nodiscard]] Size size(std::string_view name) const { return setting(name).at(0); }
  [[nodiscard]] bool flag(std::string_view name) const { return op.get(name, false); }

  /// Gives a result those of `dims` that it lacks. A tuple's members all get them.
  void set(Slot result, const Sizes& dims);
  void set(const Sizes& dims) { set(0, dims); }
  void set_member(Slot result, std::size_t member, const Sizes& dims);

  /// Gives result 0 its contents.
  void set_numbers(Sizes numbers);

  std::vector<Inferred> results;
  std::vector<std::shared_ptr<const Program>> blocks;  ///< As in `Op`, as is the next.
  double block_bytes = 0;
  Nesting& nesting;

 private:
  const std::vector<Inferred>& values_;
};

/// The position of an axis that may count from the end. Throws if there is none.
std::size_t axis_at(std::int64_t axis, std::size_t rank);

/// Gives a dynamic dimension of an input.
using InputLengths = std::function<Size(ValueId input, std::size_t axis)>;

/// What is known of every value if the inputs have those lengths, whatever the program's bindings are.
std::vector<Inferred> infer_formulas(Program program, const InputLengths& length);

/// Sets the `sized` type of each temporary that `bind_sizes` has left open, and `program.unbounded`. Returns
/// what is known of the outputs. The inputs of a block are given; those of a program go by their bound sizes.
std::vector<Inferred> infer_shapes(Program& program, const std::vector<OpId>& producers, Nesting& nesting,
                                   const std::vector<Inferred>* inputs = nullptr);

}  // namespace graphopt
