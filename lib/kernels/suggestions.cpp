#include "kernels/suggestions.hpp"

#include <algorithm>

#include "kernels/emitter.hpp"

namespace graphopt::kernels {
namespace {

using Sources = std::vector<BufferId>;

/// A sum of many tensors would otherwise carry them all along.
constexpr std::size_t kMostRealSources = 4;

Sources joined(Sources a, const Sources& b) {
  a.insert(a.end(), b.begin(), b.end());
  std::ranges::sort(a);
  a.erase(std::unique(a.begin(), a.end()), a.end());
  return a;
}

bool holds_indices(const View& view) { return view.element == Element::I64 || view.element == Element::I32; }

/// Where the first operand of a function is safe, if it is not safe everywhere.
std::optional<Suggestion::Range> domain_of(const Map& map, const Instruction& step) {
  const Instruction& second = map.code[step.b];
  switch (step.function) {
    case Function::Power:
      if (second.function == Function::Constant && second.constant == std::trunc(second.constant)) break;
      [[fallthrough]];
    case Function::Sqrt:
    case Function::Log:
    case Function::Log1p:
    case Function::Asin:
    case Function::Acos:
    case Function::Atanh: return kProbability;
    case Function::Acosh: return Suggestion::Range{1.5, 2.5};
    default: break;
  }
  return std::nullopt;
}

/// Whether an input says where -inf goes, which could leave a softmax nothing.
bool hides_by_input(const Map& map, const Instruction& step, const std::vector<View>& views,
                    const std::vector<Buffer>& buffers) {
  const Instruction& mask = map.code[step.a];
  return step.function == Function::Select && std::isinf(map.code[step.b].constant) &&
         mask.function == Function::Load && buffers[views[mask.a].buffer].region == Buffer::Region::Resident;
}

bool takes_sign_from_operands(const Instruction& step) {
  return step.function == Function::Add || step.function == Function::Subtract ||
         step.function == Function::Divide || (step.function == Function::Multiply && step.a != step.b);
}

void note_factors(const Map& map, const Instruction& step, const std::vector<View>& views,
                  std::vector<Buffer>& buffers) {
  const Instruction& a = map.code[step.a];
  const Instruction& b = map.code[step.b];
  if (step.function != Function::Multiply || a.function != Function::Load || b.function != Function::Load)
    return;
  Buffer& first = buffers[views[a.a].buffer];
  Buffer& second = buffers[views[b.a].buffer];
  if (first.bytes != second.bytes) (first.bytes < second.bytes ? first : second).suggestion.is_factor = true;
}

void follow_map(const Map& map, const std::vector<View>& views, std::vector<Buffer>& buffers) {
  std::vector<Sources> sources(static_cast<std::size_t>(map.size));
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Instruction& step = map.code[i];
    if (step.function == Function::Load) sources[i] = buffers[views[step.a].buffer].suggestion.sources;
    note_factors(map, step, views, buffers);
    if (takes_sign_from_operands(step)) sources[i] = joined(sources[step.a], sources[step.b]);
    const auto domain =
        hides_by_input(map, step, views, buffers) ? Suggestion::Range{0, 0} : domain_of(map, step);
    for (const BufferId input : domain ? sources[step.a] : Sources()) {
      if (!buffers[input].suggestion.range) buffers[input].suggestion.range = domain;
    }
  }
  for (int output = 0; output < map.outputs && map.reduction == Reduction::None; ++output) {
    Sources& own = buffers[views[output].buffer].suggestion.sources;
    if (!holds_indices(views[output]) && own.size() + sources[map.results[output]].size() <= kMostRealSources)
      own = joined(own, sources[map.results[output]]);
  }
}

}  // namespace

void follow_inputs(const Kernel& kernel, std::vector<Buffer>& buffers) {
  const auto* map = std::get_if<Map>(&kernel.parameters);
  if (map != nullptr) follow_map(*map, kernel.views, buffers);
  if (kernel.views.empty() || !holds_indices(kernel.views[0]) ||
      std::holds_alternative<Sort>(kernel.parameters))
    return;
  Sources& own = buffers[kernel.views[0].buffer].suggestion.sources;
  for (std::size_t i = 1; i < kernel.views.size() && (map != nullptr || i == 1); ++i)
    own = joined(own, buffers[kernel.views[i].buffer].suggestion.sources);
}

}  // namespace graphopt::kernels
