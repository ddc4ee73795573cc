// Which input of one program is which of another, where names do not tell.

#include <array>
#include <deque>
#include <map>
#include <set>

#include <fmt/format.h>

#include "analysis/scopes.hpp"
#include "diff/matching.hpp"
#include "formats/formats.hpp"

namespace graphopt::diff {
namespace {

using InputPairs = std::map<ValueId, ValueId>;                       ///< A's input, by B's.
using ParameterUses = std::vector<std::pair<ValueId, std::size_t>>;  ///< With a hash of what each is like.

/// A program's inputs, as far as they can be told apart without their names.
struct InputKinds {
  explicit InputKinds(const Program& source) : program(source) {
    // An input's other keys say where the model keeps it, so they may change with its name.
    auto keys = read_input_keys(program);
    for (const ValueId input : program.inputs) {
      const Value& value = program.values[input];
      InputKeys& own = keys[value.name];
      kinds[input] = fmt::format("{} {} {} {}", name_of(value.origin), program.types.text(value.type),
                                 own["constant"], own["dim_order"]);
      by_name[value.name] = input;
    }
  }

  /// The parameters in the order of their first use. Each has its module's path and the kinds of all in that,
  /// so that a bias is known by its weight.
  [[nodiscard]] ParameterUses parameters_in_use() const {
    std::vector<std::pair<ValueId, std::string_view>> uses;
    std::map<std::string_view, std::string> by_module;
    std::set<ValueId> seen;
    for (const Op& op : program.ops) {
      op.for_each_use([&](Slot /*slot*/, ValueId value) {
        if (program.values[value].origin != Origin::Parameter || !seen.insert(value).second) return;
        uses.emplace_back(value, op.metadata.scope);
        if (!op.metadata.scope.empty()) by_module[op.metadata.scope] += kinds.at(value);
      });
    }
    std::map<std::string_view, std::size_t> hashes;
    for (const auto& [module, text] : by_module)
      hashes[module] = std::hash<std::string>()(without_numbers(module) + text);
    ParameterUses parameters;
    for (const auto& [value, module] : uses)
      parameters.emplace_back(value, hashes[module] * 31 + std::hash<std::string>()(kinds.at(value)));
    return parameters;
  }

  const Program& program;
  std::map<ValueId, std::string> kinds;
  std::map<std::string, ValueId> by_name;
};

/// The longest common subsequence of the two programs' parameters. Only the common start and end, if the rest
/// is too long to compare.
InputPairs align_parameters(const ParameterUses& in_a, const ParameterUses& in_b) {
  constexpr std::size_t kMostCells = 1 << 24;
  InputPairs pairs;
  const auto pair = [&](std::size_t i, std::size_t j) {
    if (in_a[i].second == in_b[j].second) pairs[in_b[j].first] = in_a[i].first;
    return in_a[i].second == in_b[j].second;
  };
  std::size_t start = 0;
  while (start < std::min(in_a.size(), in_b.size()) && pair(start, start)) ++start;
  std::size_t rows = in_a.size() - start;
  std::size_t columns = in_b.size() - start;
  for (; rows > 0 && columns > 0 && pair(start + rows - 1, start + columns - 1); --rows) --columns;
  if (rows * columns > kMostCells) return pairs;

  std::vector longest(rows + 1, std::vector<std::uint32_t>(columns + 1));  // from each two positions on
  for (std::size_t i = rows; i-- > 0;) {
    for (std::size_t j = columns; j-- > 0;)
      longest[i][j] = in_a[start + i].second == in_b[start + j].second
                          ? longest[i + 1][j + 1] + 1
                          : std::max(longest[i + 1][j], longest[i][j + 1]);
  }
  for (std::size_t i = 0, j = 0; i < rows && j < columns;) {
    if (pair(start + i, start + j)) {
      ++i;
      ++j;
    } else {
      ++(longest[i + 1][j] >= longest[i][j + 1] ? i : j);
    }
  }
  return pairs;
}

/// An optimizer's state goes with its parameter, whose name it has at the start or the end of its own.
void pair_state(const InputKinds& a, const InputKinds& b, InputPairs& pairs) {
  std::map<std::string_view, std::string_view> name_in_a;
  for (const auto& [own, other] : pairs) name_in_a[b.program.values[own].name] = a.program.values[other].name;
  std::set<ValueId> taken;
  for (const auto& [name, input] : b.by_name) {
    if (b.program.values[input].origin != Origin::State) continue;
    for (std::size_t cut = name.find_first_of("._"); cut != std::string::npos;
         cut = name.find_first_of("._", cut + 1)) {
      const auto start = name_in_a.find(std::string_view(name).substr(0, cut));
      const auto end = name_in_a.find(std::string_view(name).substr(cut + 1));
      auto twin = a.by_name.end();
      if (start != name_in_a.end()) twin = a.by_name.find(std::string(start->second) + name.substr(cut));
      if (end != name_in_a.end()) twin = a.by_name.find(name.substr(0, cut + 1).append(end->second));
      if (twin == a.by_name.end() || a.kinds.at(twin->second) != b.kinds.at(input) ||
          !taken.insert(twin->second).second)
        continue;
      pairs[input] = twin->second;
      break;
    }
  }
}

/// Frameworks number layers as they are made, so one more layer gives every later one another's names. That
/// has happened if one name has two kinds, or the common names come in another order. Nothing otherwise.
InputPairs pair_renumbered(const InputKinds& a, const InputKinds& b) {
  const ParameterUses in_a = a.parameters_in_use();
  const ParameterUses in_b = b.parameters_in_use();
  if (in_a.size() == in_b.size()) return {};
  std::map<std::string_view, std::size_t> position_in_a;
  for (const auto& [value, likeness] : in_a)
    position_in_a.emplace(a.program.values[value].name, position_in_a.size());
  std::vector<std::size_t> agreeing;
  bool clashes = false;
  for (const auto& [value, likeness] : in_b) {
    const auto other = position_in_a.find(b.program.values[value].name);
    if (other == position_in_a.end()) continue;
    const bool agrees = a.kinds.at(in_a[other->second].first) == b.kinds.at(value);
    if (agrees) agreeing.push_back(other->second);
    clashes |= !agrees;
  }
  if (!clashes && !agreeing.empty() && std::ranges::is_sorted(agreeing)) return {};
  InputPairs pairs = align_parameters(in_a, in_b);
  if (pairs.size() < agreeing.size()) return {};
  pair_state(a, b, pairs);
  return pairs;
}

}  // namespace

std::optional<Program> with_input_names_of(const Program& a, const Program& b) {
  const auto outline = [](const Program& program, bool takes_all) {
    std::set<std::pair<std::string_view, std::string_view>> inputs;
    for (const ValueId input : program.inputs) {
      if (takes_all || program.values[input].origin == Origin::Parameter)
        inputs.emplace(program.values[input].name, program.types.text(program.values[input].type));
    }
    return inputs;
  };
  if (std::ranges::includes(outline(b, true), outline(a, true)) && outline(a, false) == outline(b, false))
    return std::nullopt;  // as after any pass
  const InputKinds in_a(a);
  const InputKinds in_b(b);
  InputPairs pairs = pair_renumbered(in_a, in_b);
  std::set<ValueId> taken;
  for (const auto& [own, other] : pairs) taken.insert(other);
  for (const auto& [name, input] : in_b.by_name) {
    const auto other = in_a.by_name.find(name);
    if (!pairs.contains(input) && other != in_a.by_name.end() && taken.insert(other->second).second)
      pairs[input] = other->second;
  }
  std::map<std::string, std::deque<ValueId>> spare;
  for (const ValueId input : a.inputs) {
    if (!taken.contains(input)) spare[in_a.kinds.at(input)].push_back(input);
  }

  std::optional<Program> renamed;
  for (const ValueId input : b.inputs) {
    if (std::deque<ValueId>& others = spare[in_b.kinds.at(input)];
        !pairs.contains(input) && !others.empty()) {
      pairs[input] = others.front();
      others.pop_front();
    }
    std::string name = pairs.contains(input) ? a.values[pairs.at(input)].name : b.values[input].name;
    if (!pairs.contains(input) && in_a.by_name.contains(name)) name += " of B";
    if (name == b.values[input].name) continue;
    if (!renamed) renamed = b;
    renamed->values[input].name = std::move(name);
  }
  return renamed;
}

}  // namespace graphopt::diff
