#include "analysis/scopes.hpp"

#include <map>
#include <unordered_map>

#include "support/text.hpp"

namespace graphopt {
namespace {

constexpr std::string_view kSeparators = "/.";
constexpr std::size_t kLeastOpsOfALayer = 5;  ///< In any stack but the first: two embeddings are not one.

/// `a`, `a/b` and `a/b/c` for `a/b/c`.
std::vector<std::string_view> prefixes_of(std::string_view scope) {
  std::vector<std::string_view> prefixes;
  for (std::size_t at = 0; at != std::string_view::npos && !scope.empty();) {
    at = scope.find_first_of(kSeparators, at + 1);
    prefixes.push_back(scope.substr(0, at));
  }
  return prefixes;
}

std::string_view matching_prefix(std::string_view scope, const std::string& glob) {
  const bool anchored = glob.starts_with('/');
  const std::string pattern(trim(glob, "/"));
  for (const std::string_view prefix : prefixes_of(scope)) {
    for (std::string_view tail = prefix;;) {
      if (glob_matches(pattern, std::string(tail))) return prefix;
      const std::size_t separator = tail.find_first_of(kSeparators);
      if (anchored || separator == std::string_view::npos) break;
      tail.remove_prefix(separator + 1);
    }
  }
  return {};
}

struct ModuleCalls {
  /// `previous` is the last op before `op` that has a scope.
  void add(std::string_view path, OpId op, OpId previous) {
    if (ranges.empty() || path != last_path || ranges.back().end != previous + 1) ranges.push_back({op, op});
    ranges.back().end = op + 1;
    last_path = path;
    ++ops;
  }

  std::vector<OpRange> ranges;
  std::string_view last_path;
  std::size_t ops = 0;
};

template <typename Visit>
void for_each_scoped_op(const Program& program, OpId end, const Visit& visit) {
  OpId previous = kNone;
  for (OpId id = 0; id < end; ++id) {
    if (program.ops[id].metadata.scope.empty()) continue;
    visit(std::string_view(program.ops[id].metadata.scope), id, previous);
    previous = id;
  }
}

// Tells repeated layers from the members of a Sequential, which are numbered too but differ.
bool end_with_the_same_op(const Program& program, const std::vector<OpRange>& calls) {
  std::map<std::string_view, std::size_t> counts;
  return std::ranges::any_of(
      calls, [&](OpRange call) { return ++counts[program.ops[call.end - 1].name] * 4 >= calls.size() * 3; });
}

// Of the patterns that cover nearly the most ops, the finest.
const ModuleCalls* likeliest_layers(const Program& program,
                                    const std::map<std::string, ModuleCalls>& by_pattern) {
  std::size_t most_ops = 0;
  for (const auto& [pattern, calls] : by_pattern) most_ops = std::max(most_ops, calls.ops);
  const auto score = [&](const ModuleCalls& calls) {
    return std::pair(end_with_the_same_op(program, calls.ranges), calls.ranges.size());
  };
  const ModuleCalls* best = nullptr;
  for (const auto& [pattern, calls] : by_pattern) {
    if (calls.ops * 10 >= most_ops * 9 && (best == nullptr || score(calls) > score(*best))) best = &calls;
  }
  return best;
}

}  // namespace

std::string without_numbers(std::string_view path) {
  std::string pattern;
  for (std::size_t at = 0; at < path.size();) {
    const std::size_t stop = std::min(path.find_first_of(kSeparators, at), path.size());
    std::string_view module = path.substr(at, stop - at);
    module = module.substr(0, module.find_last_not_of("0123456789") + 1);
    if (module.ends_with('_')) module.remove_suffix(1);
    (pattern += module.empty() ? "*" : module) += path.substr(stop, 1);
    at = stop + 1;
  }
  return pattern;
}

std::string name_of_all(const std::set<std::string_view>& scopes) {
  const auto module_at = [](std::string_view scope, std::size_t depth) {
    return scope_at_depth(scope, depth + 1).substr(scope_at_depth(scope, depth).size());
  };
  std::string name;
  for (std::size_t depth = 0; !scopes.empty() && !module_at(*scopes.begin(), depth).empty(); ++depth) {
    std::string_view module = module_at(*scopes.begin(), depth);
    const bool is_common = std::ranges::all_of(
        scopes, [&](std::string_view scope) { return module_at(scope, depth) == module; });
    const std::size_t separator = depth == 0 ? 0 : 1;
    name.append(module.substr(0, separator));
    module.remove_prefix(separator);
    const std::string pattern = is_common ? std::string(module) : without_numbers(module);
    name += pattern;
    if (pattern != "*" && pattern.size() < module.size() && module[pattern.size()] != '_')
      name += '*';  // fc1 and fc2
  }
  return name;
}

std::string_view scope_at_depth(std::string_view scope, std::size_t depth) {
  std::size_t end = 0;
  for (; depth > 0 && end != std::string_view::npos; --depth) end = scope.find_first_of(kSeparators, end + 1);
  return scope.substr(0, end);
}

bool is_within(std::string_view scope, const std::string& glob) {
  return !matching_prefix(scope, glob).empty();
}

std::vector<std::string_view> inherit_scopes(const Program& program) {
  std::vector<std::string_view> of_op(program.ops.size());
  std::vector<std::string_view> of_value(program.values.size());
  std::vector<bool> is_explicit(program.values.size());  // such a scope beats an inherited one
  for (OpId id = 0; id < program.op_count(); ++id) {
    const Op& op = program.ops[id];
    of_op[id] = op.metadata.scope;
    bool is_final = !of_op[id].empty();
    op.for_each_use([&](Slot /*slot*/, ValueId value) {
      if (program.values[value].is_input() && program.values[value].persistent && of_value[value].empty()) {
        of_value[value] = of_op[id];
        is_explicit[value] = !of_op[id].empty();
      }
      const bool is_parameter = program.values[value].origin == Origin::Parameter && is_explicit[value] &&
                                op.metadata.scope.empty();
      if (of_value[value].empty() || (is_final && !is_parameter) ||
          (!is_explicit[value] && !of_op[id].empty()))
        return;
      of_op[id] = of_value[value];
      is_final = is_explicit[value];
    });
    for (const ValueId result : op.results) {
      if (op.is_declaration()) continue;
      of_value[result] = of_op[id];
      is_explicit[result] = !op.metadata.scope.empty();
    }
  }
  return of_op;
}

std::vector<OpRange> find_module_calls(const Program& program, const std::string& glob, OpId end) {
  ModuleCalls calls;
  std::unordered_map<std::string_view, std::string_view> matches;
  for_each_scoped_op(program, end, [&](std::string_view scope, OpId id, OpId previous) {
    const auto [match, is_new] = matches.try_emplace(scope);
    if (is_new) match->second = matching_prefix(scope, glob);
    if (!match->second.empty()) calls.add(match->second, id, previous);
  });
  return calls.ranges;
}

std::vector<OpRange> find_layers(const Program& program, OpId end) {
  std::map<std::string, ModuleCalls> by_pattern;
  for_each_scoped_op(program, end, [&](std::string_view scope, OpId id, OpId previous) {
    for (const std::string_view prefix : prefixes_of(scope))
      by_pattern[without_numbers(prefix)].add(prefix, id, previous);
  });
  std::erase_if(by_pattern, [](const auto& entry) { return entry.second.ranges.size() < 2; });

  // A model may have several stacks, as an encoder and a decoder are. Each has a stretch of the pass to
  // itself.
  std::vector<OpRange> layers;
  std::size_t least_ops = 0;
  while (const ModuleCalls* stack = likeliest_layers(program, by_pattern)) {
    if (layers.empty()) least_ops = stack->ops / 10;
    std::ranges::copy(stack->ranges, std::back_inserter(layers));
    const OpRange taken{stack->ranges.front().begin, stack->ranges.back().end};
    std::erase_if(by_pattern, [&](const auto& entry) {
      const std::vector<OpRange>& calls = entry.second.ranges;
      return (calls.front().begin < taken.end && taken.begin < calls.back().end) ||
             entry.second.ops < std::max(least_ops, kLeastOpsOfALayer * calls.size());
    });
  }
  std::ranges::sort(layers, {}, &OpRange::begin);
  return layers;
}

}  // namespace graphopt
