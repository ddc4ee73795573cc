// Paddle's options for excluding parts of the segments.

#include <map>
#include <set>

#include "analysis/selector.hpp"
#include "remat/segmentation.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

// A chunk is a run of forward ops on one mesh. With M meshes, the first sr * M chunks are spared.
void exclude_first_chunks(RematContext& context, std::int64_t sr, std::vector<plan::Segment>& segments) {
  if (sr == 0) return;
  std::vector<OpId> chunk_starts;
  std::set<std::string> meshes;
  const std::string* current = nullptr;
  for (OpId id = 0; id < context.problem().backward_begin; ++id) {
    const Op& op = context.program().ops[id];
    if (op.metadata.mesh.empty() || op.is_declaration() ||
        (current != nullptr && *current == op.metadata.mesh))
      continue;
    current = &op.metadata.mesh;
    meshes.insert(*current);
    chunk_starts.push_back(id);
  }
  const std::size_t spared = static_cast<std::size_t>(sr) * std::max<std::size_t>(meshes.size(), 1);
  const OpId first = spared < chunk_starts.size() ? chunk_starts[spared] : context.problem().backward_begin;
  for (plan::Segment& segment : segments) segment.begin = std::max(segment.begin, first);
  std::erase_if(segments, [](plan::Segment segment) { return segment.begin >= segment.end; });
  if (segments.empty())
    context.log().notes.push_back(fmt::format("sr={} spares every segment; on one mesh, any sr does", sr));
}

struct Pattern {
  std::vector<std::string> ops;
  std::size_t main_begin = 0;
  std::size_t main_end = 0;
  std::int64_t most_matches = -1;
};

Pattern parse_pattern(const std::string& text) {
  const std::vector<std::string_view> fields = split(text, ':');
  const auto number = fields.size() == 4 ? parse_integer(fields[3]) : -1;
  if (fields.size() < 3 || fields.size() > 4 || fields[1].empty() || !number) {
    fail("'{}' is not PRE:MAIN:SUF or PRE:MAIN:SUF:NUM, such as matmul+add:softmax::2", text);
  }
  Pattern pattern{.most_matches = *number};
  for (std::size_t field = 0; field < 3; ++field) {
    if (field == 1) pattern.main_begin = pattern.ops.size();
    for (const std::string_view op : split(fields[field], '+')) pattern.ops.emplace_back(op);
    if (field == 1) pattern.main_end = pattern.ops.size();
  }
  return pattern;
}

class Matcher {
 public:
  Matcher(const RematContext& context, const Pattern& pattern)
      : program_(context.program()), problem_(context.problem()), pattern_(pattern) {}

  /// Neighbours in program order, by mesh. Constants and packs stand between the ops that users think of
  /// as adjacent, so they are passed over unless the pattern names them.
  [[nodiscard]] std::vector<std::vector<std::vector<OpId>>> sequences() const {
    std::map<std::string, std::vector<OpId>> by_mesh;
    for (OpId id = 0; id < problem_.backward_begin; ++id) {
      const Op& op = program_.ops[id];
      const bool is_named = std::ranges::any_of(
          pattern_.ops, [&](const std::string& type) { return op_type_matches(type, op); });
      const bool is_glue = problem_.nodes[id].reads.empty() || op.facts.kind == OpKind::Unpack;
      if (is_named || !is_glue) by_mesh[op.metadata.mesh].push_back(id);
    }
    std::vector<std::vector<std::vector<OpId>>> groups;
    for (const auto& [mesh, ops] : by_mesh) {
      auto& matches = groups.emplace_back();
      for (std::size_t start = 0; start + pattern_.ops.size() <= ops.size(); ++start) {
        const auto window = std::span(ops).subspan(start, pattern_.ops.size());
        const auto fits = [&](const std::string& type, OpId id) {
          return op_type_matches(type, program_.ops[id]);
        };
        if (std::ranges::equal(pattern_.ops, window, fits))
          matches.emplace_back(window.begin(), window.end());
      }
    }
    return groups;
  }

  /// Ops that each read the one before, by segment.
  [[nodiscard]] std::vector<std::vector<std::vector<OpId>>> chains(
      const std::vector<plan::Segment>& segments) const {
    std::vector<std::vector<std::vector<OpId>>> groups;
    for (const plan::Segment segment : segments) {
      auto& matches = groups.emplace_back();
      for (OpId last = segment.begin; last < segment.end; ++last) {
        std::vector<OpId> match(pattern_.ops.size());
        if (chain_ends_at(last, match.size() - 1, segment.begin, match)) matches.push_back(std::move(match));
      }
    }
    return groups;
  }

 private:
  bool chain_ends_at(OpId op, std::size_t position, OpId earliest, std::vector<OpId>& match) const {
    if (op == kNone || op < earliest || !op_type_matches(pattern_.ops[position], program_.ops[op]))
      return false;
    match[position] = op;
    return position == 0 || std::ranges::any_of(problem_.nodes[op].reads, [&](plan::Read read) {
             return chain_ends_at(problem_.tensors[read.tensor].producer, position - 1, earliest, match);
           });
  }

  const Program& program_;
  const plan::Problem& problem_;
  const Pattern& pattern_;
};

void exclude_pattern(RematContext& context, const std::vector<plan::Segment>& segments,
                     const std::string& text, bool is_chain) {
  const Pattern pattern = parse_pattern(text);
  const Matcher matcher(context, pattern);
  std::size_t found = 0;
  std::size_t spared = 0;
  for (const auto& matches : is_chain ? matcher.chains(segments) : matcher.sequences()) {
    found += matches.size();
    const std::size_t most =
        pattern.most_matches < 0 ? matches.size() : static_cast<std::size_t>(pattern.most_matches);
    for (std::size_t i = 0; i < std::min(most, matches.size()); ++i, ++spared) {
      for (std::size_t at = pattern.main_begin; at < pattern.main_end; ++at) context.exclude(matches[i][at]);
    }
  }
  if (found == 0) fail("'{}' matches no forward ops", text);
  context.log().notes.push_back(fmt::format("pattern {} spares {} of its {} matches", text, spared, found));
}

void exclude_segments(const std::vector<std::int64_t>& positions, std::vector<plan::Segment>& segments) {
  const std::set<std::int64_t, std::greater<>> distinct(positions.begin(), positions.end());
  if (distinct.size() != positions.size()) fail("a position is given twice");
  for (const std::int64_t position : distinct) {
    if (position >= std::ssize(segments))
      fail("there is no segment {}; the {} are numbered from 0", position,
           count_of(segments.size(), "segment"));
    segments.erase(segments.begin() + position);
  }
}

}  // namespace

void apply_exclusions(RematContext& context, const RecomputeOptions& options,
                      std::vector<plan::Segment>& segments) {
  exclude_first_chunks(context, options.excluded_chunks, segments);
  if (segments.empty()) return;
  for (const std::string& pattern : options.excluded_patterns)
    within("refined_ops_patterns",
           [&] { exclude_pattern(context, segments, pattern, options.patterns_are_chains); });
  within("no_recompute_segments", [&] { exclude_segments(options.excluded_segments, segments); });
}

}  // namespace graphopt
