#pragma once

// A scope is a path of modules, separated by `/` (Paddle) or `.` (PyTorch).

#include <set>
#include <string>
#include <vector>

#include "ir/program.hpp"

namespace graphopt {

/// `Net/Block` for `Net/Block_3`; `net.h.*` for `net.h.3`.
std::string without_numbers(std::string_view path);

/// One name for scopes that differ only in their numbers, without those in which they do.
std::string name_of_all(const std::set<std::string_view>& scopes);

/// Its first `depth` modules.
std::string_view scope_at_depth(std::string_view scope, std::size_t depth);

/// Whether `glob` matches the scope or one around it, as in `find_module_calls`.
bool is_within(std::string_view scope, const std::string& glob);

/// Each op's scope. One that has none, such as a gradient or an update in Paddle, takes that of what it
/// reads.
std::vector<std::string_view> inherit_scopes(const Program& program);

/// Each call of a module whose path matches `glob`, among the first `end` ops. The glob may match from any
/// module on, unless it starts with `/`; the outermost match wins. Ops without a scope do not end a call.
std::vector<OpRange> find_module_calls(const Program& program, const std::string& glob, OpId end);

/// The calls of the model's repeated block: of the paths that differ only in their numbers, those that
/// cover the most ops, taken at the finest level that still covers nearly as many. Further stacks follow in
/// the same way. Empty if nothing repeats.
std::vector<OpRange> find_layers(const Program& program, OpId end);

}  // namespace graphopt
