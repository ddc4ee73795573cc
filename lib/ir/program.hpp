#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/attribute.hpp"
#include "ir/facts.hpp"
#include "ir/ids.hpp"
#include "ir/type.hpp"
#include "support/shared_text.hpp"

namespace graphopt {

/// How a program is stored. Only lib/formats depends on it.
enum class Format : std::uint8_t { Graphopt, Pir };

/// Whose ops a program is made of, and whose conventions it follows.
enum class Dialect : std::uint8_t { Aten, Paddle };

enum class Phase : std::uint8_t { Forward, Backward, Update };

/// Where a value comes from. Everything but a temporary is an input, resident before the step starts.
enum class Origin : std::uint8_t { Temporary, Data, Parameter, State, Gradient };

/// Where a value's bytes are. Only those on the device count towards the peak.
enum class Placement : std::uint8_t {
  Device,
  Host,     ///< Such as a seed, or a count that the host needs in order to launch a kernel.
  Nowhere,  ///< A result that has a type, but that its kernel does not allocate.
};

std::string_view name_of(Format format);
std::string_view name_of(Phase phase);
std::string_view name_of(Origin origin);

/// Counts a step's GPUs from 0.
using Gpu = std::uint8_t;
using GpuSet = std::bitset<64>;

struct Value {
  std::string name;         ///< Empty for a PIR temporary, which has only its number.
  std::int64_t number = 0;  ///< Its id in a PIR file.
  TypeId type = 0;
  TypeId sized = 0;  ///< `type` with dynamic dimensions bound, as far as they are known.
  Origin origin = Origin::Temporary;
  Placement placement = Placement::Device;
  bool has_bound_for_size = false;  ///< Its size depends on the data, and `sized` is the most that it can be.
  bool persistent = false;          ///< Its storage outlives the step.
  bool stops_gradient = false;
  Gpu gpu = 0;            ///< Of a copy on the host: the one that it came from.
  bool is_added = false;  ///< A pass made it.
  std::string original;   ///< The name of the file's value that it is a copy, a part or a sum of parts of.

  [[nodiscard]] bool is_input() const { return origin != Origin::Temporary; }
};

/// `mm` for `aten.mm.default`.
std::string_view brief_op_name(std::string_view name);

/// What a file says about an op's place in the model. The proof never takes it as a reason for equality.
struct Metadata {
  std::string scope;
  std::string source;  ///< The line of the model that it came from.
  std::string mesh;    ///< The process mesh of a distributed op.
  std::optional<Phase> phase;
  std::optional<std::int64_t> segment;  ///< The recompute segment that the user put it in.
  bool keep = false;                    ///< Its results are not to be recomputed.
  bool recomputed = false;              ///< It is a clone.
};

/// An op as it was read. A writer compares the fingerprints with the op's present ones to find edits.
struct OpSource {
  SharedText text;  ///< Empty for an op that graphopt made.
  std::uint64_t fingerprint = 0;
  std::uint64_t facts_fingerprint = 0;
};

struct Program;

struct Op {
  std::string name;
  std::vector<ValueId> operands;  ///< kNone stands for an absent optional operand.
  std::vector<ValueId> results;
  std::vector<Attribute> attributes;
  Metadata metadata;
  Facts facts;

  // Read-only: regions and unknown keys are written back from `source`.
  std::string body;                                   ///< A canonical form, free of the file's value ids.
  std::vector<ValueId> captured;                      ///< Outer values that its regions use.
  ThinVector<std::string> nested_ops;                 ///< The distinct op names in its regions.
  ThinVector<std::shared_ptr<const Program>> blocks;  ///< By region, sized. Empty if that could not be done.
  double block_bytes = 0;  ///< The most that they hold at once. It may be infinite.
  OpSource source;

  /// Null if there is none.
  [[nodiscard]] const Attribute* attribute(std::string_view key) const;

  /// Null if the attribute is missing or of another kind.
  template <typename Content>
  [[nodiscard]] const Content* find(std::string_view key) const {
    const Attribute* found = attribute(key);
    return found == nullptr ? nullptr : std::get_if<Content>(&found->value);
  }

  template <typename Content>
  [[nodiscard]] Content get(std::string_view key, const Content& fallback) const {
    const auto* content = find<Content>(key);
    return content == nullptr ? fallback : *content;
  }

  void set(Attribute changed);
  void erase(std::string_view key);

  /// Calls `visit(slot, value)` for present operands, then for captured values in the slots after them.
  template <typename Visit>
  void for_each_use(const Visit& visit) const {
    Slot slot = 0;
    for (; slot < operands.size(); ++slot) {
      if (operands[slot] != kNone) visit(slot, operands[slot]);
    }
    for (const ValueId value : captured) visit(slot++, value);
  }

  [[nodiscard]] bool is_declaration() const {
    return facts.effect == Effect::Input || facts.effect == Effect::Output;
  }
};

struct Output {
  std::string name;
  ValueId value = kNone;
};

/// The parts of a file around its ops, kept for writing it back.
struct Envelope {
  Format format = Format::Graphopt;
  std::int64_t version = 1;
  std::string json;
  int indent = -1;  ///< Of a PIR file; -1 is compact.
  bool ends_in_newline = false;
  bool names_temporaries = true;  ///< Otherwise the file numbers them.
  std::string card;               ///< The GPU that it was traced on, as its driver names it.
  std::string half;               ///< `forward` or `backward`, for a program that `split` has just made.
};

class Profile;

/// One training step. Ops run in order, and each value is defined once.
struct Program {
  Dialect dialect = Dialect::Aten;
  Envelope envelope;
  TypeTable types;
  std::vector<Value> values;
  std::vector<Op> ops;
  std::vector<ValueId> inputs;
  std::vector<Output> outputs;
  std::map<ValueId, std::vector<std::int64_t>> dim_orders;  ///< Of added inputs that are not row-major.
  std::int64_t last_number = 0;  ///< The largest PIR value id in use, those inside regions included.

  Bindings bindings;                   ///< The sizes that `Value::sized` stands on.
  Bindings example_bindings;           ///< The file's own, at which its FLOPs and traffic were counted.
  bool has_inferred_names = false;     ///< `name_lengths` has put formulas in the types. Sizes ignore them.
  std::vector<std::string> unbound;    ///< Dimensions that `bindings` lacks.
  std::vector<std::string> unbounded;  ///< The places of the ops that make a size with no known bound.
  std::shared_ptr<const Profile> profile;  ///< Null without measurements.
  GpuSet
      ignored_gpus;  ///< Their values and scratch count as no bytes, so that the others can be planned alone.

  [[nodiscard]] const Type& type_of(ValueId value) const { return types[values[value].type]; }
  [[nodiscard]] const Type& sized_type_of(ValueId value) const { return types[values[value].sized]; }
  [[nodiscard]] std::int64_t bytes_of(ValueId value) const { return types.bytes(values[value].sized); }
  [[nodiscard]] bool is_on_device(ValueId value) const {
    return values[value].placement == Placement::Device;
  }
  [[nodiscard]] std::int64_t device_bytes_of(ValueId value) const {
    return is_on_device(value) && !ignored_gpus[values[value].gpu] ? bytes_of(value) : 0;
  }
  [[nodiscard]] OpId op_count() const { return static_cast<OpId>(ops.size()); }

  /// Whether it fetches or stores inputs that are kept off the device.
  [[nodiscard]] bool streams() const { return std::ranges::any_of(ops, &Facts::streams, &Op::facts); }

  /// One more than the highest GPU of any value.
  [[nodiscard]] std::size_t gpu_count() const;

  /// A value's name, or `%12`.
  [[nodiscard]] std::string label(ValueId value) const;

  /// `op 12 (pd_op.matmul in Net/Linear)`.
  [[nodiscard]] std::string place(OpId op) const;

  /// For each value the op that defines it, or kNone.
  [[nodiscard]] std::vector<OpId> producers() const;
};

/// Throws unless each value is defined once and before its uses, names are unique, and facts fit their ops.
/// Every analysis relies on this and checks none of it again.
void verify_structure(const Program& program);

}  // namespace graphopt
