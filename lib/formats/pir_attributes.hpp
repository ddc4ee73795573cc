#pragma once

// PIR's typed attributes, and the metadata that PIR keeps in attributes.

#include "ir/program.hpp"

namespace graphopt {

class Node;

namespace pir {

Attribute make(std::string name, AttributeValue value, std::string type);

// Attributes for new ops. Paddle loads an op only if each has the type that its definition asks for.
inline Attribute boolean(const char* name, bool value) { return make(name, value, "0.a_bool"); }
inline Attribute int32(const char* name, std::int64_t value) { return make(name, value, "0.a_i32"); }
inline Attribute int64(const char* name, std::int64_t value) { return make(name, value, "0.a_i64"); }
inline Attribute float32(const char* name, double value) {
  return make(name, double{static_cast<float>(value)}, "0.a_f32");
}
inline Attribute float64(const char* name, double value) { return make(name, value, "0.a_f64"); }
inline Attribute string(const char* name, const std::string& value) { return make(name, value, "0.a_str"); }
inline Attribute int64_list(const char* name, const Integers& values) {
  return make(name, values, values.empty() ? "[]" : "0.a_i64[]");
}
inline Attribute shape(const Integers& dims) { return make("shape", dims, "1.a_intarray"); }
inline Attribute dtype(Element type) { return make("dtype", std::string(dtype_name(type)), "1.a_dtype"); }
inline Attribute cpu_place() { return make("place", AttributeList{1, 0, ""}, "1.a_place"); }

/// Wherever the executor runs the program.
inline Attribute default_place() { return make("place", AttributeList{0, 0, ""}, "1.a_place"); }

/// Reads `{"N": name, "AT": {"#": type, "D": value}}`. Any other form of "AT" is kept as a dictionary.
Attribute read_attribute(Node entry);

/// The JSON for "AT". Without a `type`, it takes the widest one that suits the value.
std::string tagged_json(const AttributeValue& value, std::string_view type);

/// Whether the op has Paddle's mark of its phase.
bool has_role(const Op& op);

/// The metadata that the op's attributes state.
Metadata metadata_in_attributes(const Op& op);

/// The op's attributes, changed to state `op.metadata`. Paddle marks phases on all ops or on none, so a
/// phase is stated only if the program `has_roles`.
std::vector<Attribute> attributes_with_metadata(Op op, bool has_roles);

}  // namespace pir
}  // namespace graphopt
