#include "analysis/selector.hpp"

#include <set>

#include "analysis/scopes.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

// A PIR value that has no name goes by its id, `%12`.
Selection by_name(const Program& program, const std::string& glob, OpId /*end*/) {
  std::set<ValueId> outputs;
  for (const Output& output : program.outputs) {
    if (glob_matches(glob, output.name)) outputs.insert(output.value);
  }
  const auto id = parse_integer(std::string_view(glob).substr(glob.starts_with('%') ? 1 : 0));
  const std::vector<OpId> producers = program.producers();
  Selection selection;
  for (ValueId value = 0; value < producers.size(); ++value) {
    const Value& entry = program.values[value];
    const bool is_named = !entry.name.empty() && glob_matches(glob, entry.name);
    if (!is_named && !outputs.contains(value) && (entry.number <= 0 || id != entry.number)) continue;
    selection.values.push_back(value);
    if (!entry.is_input() && producers[value] != kNone) selection.ops.push_back(producers[value]);
  }
  selection.results = selection.values;
  return selection;
}

Selection by_op_type(const Program& program, const std::string& glob, OpId end) {
  Selection selection;
  for (OpId id = 0; id < end; ++id) {
    const Op& op = program.ops[id];
    if (!op_type_matches(glob, op)) continue;
    selection.ops.push_back(id);
    selection.values.insert(selection.values.end(), op.results.begin(), op.results.end());
    if (!op.results.empty()) selection.results.push_back(op.results[0]);
  }
  return selection;
}

Selection by_scope(const Program& program, const std::string& glob, OpId end) {
  std::vector<OpId> last_use(program.values.size(), 0);
  for (OpId id = 0; id < end; ++id) {
    program.ops[id].for_each_use([&](Slot /*slot*/, ValueId value) { last_use[value] = id; });
  }
  Selection selection;
  for (const OpRange call : find_module_calls(program, glob, end)) {
    for (OpId id = call.begin; id < call.end; ++id) {
      selection.ops.push_back(id);
      for (const ValueId result : program.ops[id].results) {
        selection.values.push_back(result);
        const bool ends_the_call = id + 1 == call.end && result == program.ops[id].results[0];
        if (last_use[result] >= call.end || ends_the_call) selection.results.push_back(result);
      }
    }
  }
  return selection;
}

}  // namespace

std::vector<std::string> selectable_names(const Program& program) {
  std::set<std::string_view> names;
  for (const Value& value : program.values) names.insert(value.name);
  for (const Output& output : program.outputs) names.insert(output.name);
  for (const Op& op : program.ops) {
    names.insert({op.name, brief_op_name(op.name), op.metadata.scope});
    for (const std::string_view module : split(op.metadata.scope, '/')) names.insert(module);
  }
  return {names.begin(), names.end()};
}

bool op_type_matches(const std::string& glob, const Op& op) {
  if (glob_matches(glob, op.name)) return true;
  const std::size_t dot = op.name.find('.');
  if (dot == std::string::npos) return false;
  const std::string tail = op.name.substr(dot + 1);
  return glob_matches(glob, tail) || glob_matches(glob, tail.substr(0, tail.find('.')));
}

Selection select(const Program& program, const std::string& selector, OpId end) {
  using Method = Selection (*)(const Program&, const std::string&, OpId);
  const std::vector<std::pair<std::string, Method>> methods{
      {"name:", by_name}, {"op:", by_op_type}, {"scope:", by_scope}};
  const bool prefixed =
      std::ranges::any_of(methods, [&](const auto& method) { return selector.starts_with(method.first); });
  for (const auto& [prefix, method] : methods) {
    if (prefixed && !selector.starts_with(prefix)) continue;
    Selection selection = method(program, selector.substr(prefixed ? prefix.size() : 0), end);
    if (!selection.values.empty() || !selection.ops.empty()) return selection;
  }
  const std::string_view typed = std::string_view(selector).substr(prefixed ? selector.find(':') + 1 : 0);
  fail("'{}' matches no value name, value id, forward op type or scope; `graphopt print` lists them{}",
       selector, suggestion(typed, selectable_names(program)));
}

std::vector<ValueId> select_inputs(const Program& program, const std::vector<std::string>& selectors) {
  std::set<ValueId> inputs;
  for (const std::string& selector : selectors) {
    Selection selection = select(program, selector, program.op_count());
    for (const OpId id : selection.ops) {
      program.ops[id].for_each_use([&](Slot /*slot*/, ValueId value) {
        if (program.values[value].origin == Origin::Parameter) selection.values.push_back(value);
      });
    }
    std::erase_if(selection.values, [&](ValueId value) { return !program.values[value].is_input(); });
    if (selection.values.empty()) fail("'{}' selects no input, nor an op that reads a parameter", selector);
    inputs.insert(selection.values.begin(), selection.values.end());
  }
  return {inputs.begin(), inputs.end()};
}

}  // namespace graphopt
