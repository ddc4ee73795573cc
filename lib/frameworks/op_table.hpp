#pragma once

// One record for each op that a dialect knows. The records are in `aten/*_ops.cpp` and `paddle/*_ops.cpp`.

#include <functional>
#include <optional>
#include <unordered_map>

#include "frameworks/tiling_rule.hpp"
#include "ir/builder.hpp"

namespace graphopt {

class Lowering;
class Polynomial;
class ShapeCall;
struct OpRecord;
struct OptimizerStep;

/// An op in its program, as a record's rules see it.
struct OpContext {
  const Program& program;
  const std::vector<OpId>& producers;
  const Op& op;
  const OpRecord& record;

  /// By its name in the signature. kNone if the op has no such operand.
  [[nodiscard]] ValueId operand(std::string_view name) const;

  /// With dimensions bound. It is absent for kNone.
  [[nodiscard]] const Type& type(ValueId value) const;
  [[nodiscard]] Integers dims(Slot operand) const { return type(op.operands[operand]).dims; }

  /// Null for kNone, and for an input that no op declares.
  [[nodiscard]] const Op* producer(ValueId value) const;
};

struct GradientCall {
  Builder& builder;
  const Op& op;
  std::vector<bool> wanted;                ///< By operand.
  std::function<ValueId(Slot)> of_result;  ///< Builds the gradient of a result.
};

using ShapeRule = std::function<void(ShapeCall&)>;
using LoweringRule = std::function<void(Lowering&)>;

/// Appends ops, and returns the operands' gradients in order: kNone, or nothing, for those not wanted.
using GradientRule = std::function<std::vector<ValueId>(const GradientCall&)>;

/// How an op takes part in `infer_lengths`.
enum class LengthRole : std::uint8_t { None, Table, Lookup, TopK, Prefix, Concatenation, EqualParts };

/// The names of an op's operands and results, in a dialect that fixes their number.
struct Signature {
  std::vector<std::string_view> operands;
  std::vector<std::string_view> results;
  std::vector<Alias> shaped_like;             ///< Results that have an operand's shape.
  const char* gradient_attributes = nullptr;  ///< Those that its gradient op takes; null if it has none.

  /// kNone if there is no such name.
  [[nodiscard]] Slot operand(std::string_view name) const;
  [[nodiscard]] Slot result(std::string_view name) const;
};

/// Ops that define the same results as another, up to rounding, and that can be cut where that one cannot.
struct Decomposition {
  bool (*append)(Builder&, const OpContext&) = nullptr;  ///< False if it does not apply.
  std::string_view identity;                             ///< In words, for the verdict that assumes it.
};

/// All that graphopt knows about one op. Every field may be left out.
struct OpRecord {
  /// What holds for every call. A dialect merges it with its generated table, or with what a file declares.
  Facts facts;
  bool may_copy = false;  ///< A file may declare it a copy.

  /// Adjusts the facts to one call's attributes and operands.
  void (*refine)(const OpContext&, Facts&) = nullptr;
  bool (*skips_result)(const OpContext&, std::string_view result) = nullptr;  ///< It is not allocated.

  /// Gives its results' dynamic dimensions, where they are not simply an operand's by the signature.
  ShapeRule shape;
  ShapeRule contents;  ///< Gives those of result 0, which is small.
  LengthRole length_role = LengthRole::None;

  /// Only for ops that a roofline finds compute-bound. For others, the bytes moved decide the time.
  std::function<double(const OpContext&)> flops;

  /// An estimate of the bytes that its kernel allocates for itself, where that is known to be large.
  Polynomial (*scratch)(const OpContext&) = nullptr;

  /// How many elements its last result has, if that is a workspace of which the file gives no true size.
  double (*workspace)(const OpContext&) = nullptr;

  /// Of attention: the operand with the queries, which the keys follow. Its FLOPs grow with both lengths.
  Slot queries = kNone;

  /// Builds the op from the runtime's kernels.
  LoweringRule lower;
  bool takes_padding = false;  ///< `lower` accepts vectors whose length depends on the data.

  TilingRuleMaker tiling;

  Decomposition decompose;

  /// The op that does the same by overwriting operand 0, which it returns.
  std::string_view in_place;

  GradientRule gradient;
  std::optional<std::vector<Slot>> differentiable;  ///< Operands that gradients reach; unset if unknown.

  /// Of an op with a `mask` fact: rebuilds result 0 bit for bit from the operands and the mask.
  ValueId (*apply_mask)(Builder&, const Op&) = nullptr;

  /// Of a random op: draws a seed and puts it among the operands, if this call can take one.
  void (*add_seed)(Builder&, Op&) = nullptr;

  /// Appends what replaces the op for inference, where that is more than a flag. False if it does not apply.
  bool (*append_for_inference)(Builder&, const Op&) = nullptr;

  /// Of an optimizer op: completes `step`, which has its parameter and gradient.
  void (*read_step)(const OpContext&, OptimizerStep& step) = nullptr;

  std::optional<Signature> signature;
};

class OpTable {
 public:
  /// `prefix` is the dialect's usual namespace, such as `aten.`. The families add their records in turn.
  OpTable(std::string prefix, std::initializer_list<void (*)(OpTable&)> families)
      : prefix_(std::move(prefix)) {
    for (const auto add_family : families) add_family(*this);
  }

  /// Gives `record` to each of `names`, which are separated by spaces and leave out the prefix and the
  /// overload `.default`. `sym::add` is `sym.add`, in another namespace. No op may be added twice.
  void add(std::string_view names, const OpRecord& record);

  /// For filling in defaults. It adds an empty record if there is none.
  OpRecord& operator[](std::string_view name) { return records_[qualified(name)]; }

  /// By an op's full name; null if there is none.
  [[nodiscard]] const OpRecord* find(std::string_view name) const;

  /// For an op that must have a record, such as one that a pass adds.
  [[nodiscard]] const OpRecord& at(std::string_view name) const;

  /// Also null if the op does not match the signature, as when another release defines it otherwise.
  [[nodiscard]] const OpRecord* match(const Op& op) const;

  /// The full names, in order, of the ops that can be cut into tiles, and of those that the runtime executes.
  [[nodiscard]] std::vector<std::string> tileable() const;
  [[nodiscard]] std::vector<std::string> runnable() const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  [[nodiscard]] std::vector<std::string> names_where(bool (*holds)(const OpRecord&)) const;
  [[nodiscard]] std::string qualified(std::string_view name) const;

  std::string prefix_;
  std::unordered_map<std::string, OpRecord, Hash, std::equal_to<>> records_;
};

}  // namespace graphopt
