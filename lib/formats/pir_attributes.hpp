#pragma once

// PIR's typed attributes, and the metadata that PIR keeps in attributes.

#include "ir/program.hpp"

namespace graphopt {

class Node;

namespace pir {

// Attributes for new ops. Paddle loads an op only if each has the type that its definition asks for.
Attribute boolean(std::string name, bool value);
Attribute int32(std::string name, std::int64_t value);
Attribute int64(std::string name, std::int64_t value);
Attribute float32(std::string name, double value);
Attribute float64(std::string name, double value);
Attribute string(std::string name, std::string value);
Attribute int64_list(std::string name, const Integers& values);
Attribute shape(const Integers& dims);
Attribute dtype(Element element);
Attribute cpu_place();

/// Wherever the executor runs the program.
Attribute default_place();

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
