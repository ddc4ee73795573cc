#pragma once

#include <string>
#include <string_view>

#include "formats/files.hpp"
#include "ir/manifest.hpp"
#include "ir/profile.hpp"
#include "ir/program.hpp"

namespace graphopt {

inline constexpr std::size_t kMostProgramBytes = std::size_t{2} << 30;

/// Reads either format. The program has only the facts that its file declares; see `prepare`.
Program read_program(std::string file);

/// By input: what its file says of it beyond its name, type and kind, such as its contents or its place in
/// the model. The values are JSON.
using InputKeys = std::map<std::string, std::string>;
std::map<std::string, InputKeys> read_input_keys(const Program& program);

/// The programs that a file gives in place of calls that the runtime has no kernels for, as JSON. They are
/// found by `call_signature`.
std::map<std::string, std::string> read_decompositions(const Program& program);
std::string call_signature(const Program& program, const Op& op);

/// Writes a program in the format that it was read from.
void write_program(const Program& program, const Sink& sink);
std::string write_program(const Program& program);
void save_program(const std::string& path, const Program& program);

/// The files are named as they are found from the manifest's folder; `backward` may be empty.
std::string write_manifest(const Manifest& manifest, const std::string& forward, const std::string& backward);

/// For each output, the input whose gradient the file says that it is, or nothing.
std::vector<std::string> gradient_owners(const Program& program);

/// A file of measured op times; docs/formats.md describes it.
Profile read_profile(std::string_view text);

/// A text file as plain UTF-8, whether it has a byte-order mark or is UTF-16. For a file that people are
/// likely to pass by mistake, it throws and says what that is.
std::string as_json_text(std::string file);

}  // namespace graphopt
