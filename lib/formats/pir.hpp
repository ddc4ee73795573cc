#pragma once

// Paddle's PIR JSON, as `serialize_pir_program` writes it.

#include "formats/files.hpp"
#include "formats/op_list.hpp"

namespace graphopt {

Program read_pir(OpList& file);

/// The block of one of an op's regions, as a program of its own. Its inputs are the block's arguments and
/// then `op.captured`, each declared by a `data` op. Its last op is still the block's `yield`.
Program read_pir_region(const Program& program, const Op& op, std::size_t region);

/// Sets the body, the captured values and the nested ops of an op in `program`, from its source.
void read_pir_regions(const Program& program, Op& op);

/// Each op, as a file has it.
std::vector<std::string> pir_op_texts(const Program& program);

void write_pir(const Program& program, const Sink& sink);

/// `1.matmul` in a file is `pd_op.matmul` in a program.
std::string expand_op_name(std::string_view name);
std::string compress_op_name(const std::string& name);

/// Paddle writes a NaN attribute as `NaN`, but reads only `NAN`. `json` must be compact.
std::string with_loadable_nans(std::string json);

Type read_pir_type(Node node);
std::string pir_type_text(const Type& type);

}  // namespace graphopt
