#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "ir/program.hpp"

namespace graphopt {

/// Makes a program from another one, op by op. It starts with the source's values and none of its ops.
class Builder {
 public:
  explicit Builder(const Program& source);

  [[nodiscard]] const Program& program() const { return program_; }
  TypeId intern(const Type& type) { return program_.types.intern(type); }

  /// `hint`, which must contain a dot, becomes a unique name in a format that names its temporaries.
  ValueId add_value(TypeId type, const std::string& hint);

  /// A new value of the same type, on the same GPU and with the same original, named after the old one.
  ValueId add_value_like(ValueId value, std::string_view suffix);

  /// Gives `value`'s original to the tensors that were added from `first` on.
  void derive_from(ValueId value, ValueId first);
  [[nodiscard]] ValueId next_value() const { return static_cast<ValueId>(program_.values.size()); }

  /// Without this, an added value is on the GPU of the values that it is computed from, or else with.
  void set_gpu(ValueId added, Gpu gpu);

  /// A new value for each type.
  std::vector<ValueId> add_values(const std::vector<Type>& types);

  /// Throws if the name is taken.
  ValueId add_input(const std::string& name, const Type& type, Origin origin);

  /// Forgets the source's inputs and outputs, so that the next ones can give others.
  void start_interface(std::string half);
  void forget_outputs() { program_.outputs.clear(); }
  void keep_input(ValueId input) { program_.inputs.push_back(input); }
  void make_input(ValueId value, const std::string& name, Origin origin);
  void add_output(const std::string& name, ValueId value) { program_.outputs.push_back({name, value}); }

  void reserve(std::size_t ops) { program_.ops.reserve(ops); }
  void append(Op op) { program_.ops.push_back(std::move(op)); }

  /// Appends `op`, reading `operands` in place of its own.
  void append(Op op, const std::vector<ValueId>& operands);

  /// Appends a new op with the current metadata.
  void create(Op op) {
    op.metadata = metadata_;
    append(std::move(op));
  }

  /// Makes the last op, whose first result is `added`, define `value` in its place.
  void rename_last(ValueId added, ValueId value);

  /// The metadata that `create` gives to ops from now on.
  void set_metadata(Metadata metadata) { metadata_ = std::move(metadata); }

  void set_dim_order(ValueId input, std::vector<std::int64_t> order) {
    program_.dim_orders[input] = std::move(order);
  }
  Value& value(ValueId id) { return program_.values[id]; }
  Op& op(OpId position) { return program_.ops[position]; }

  /// Call `prepare` on the result, which completes the facts and sizes of the new ops.
  Program finish() &&;

 private:
  void infer_gpus();

  Program program_;
  std::vector<bool> has_gpu_;  ///< By value.
  Metadata metadata_;
  std::unordered_set<std::string> names_;  ///< Those that an added one, which has a dot, could clash with.
};

}  // namespace graphopt
