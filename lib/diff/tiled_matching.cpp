// `match_tiled_ops` of matching.hpp.

#include "check/tiles/tiled_comparison.hpp"
#include "diff/matching.hpp"

namespace graphopt::diff {
namespace {

/// By op of `decomposed`: the op of `original` that defines its first result, or kNone. Ops without a result
/// are never decomposed, so they pair off in order.
std::vector<OpId> find_originals(const Program& original, const Program& decomposed) {
  const std::vector<OpId> producers = original.producers();
  std::vector<OpId> originals;
  OpId next = 0;
  for (const Op& op : decomposed.ops) {
    while (op.results.empty() && !original.ops[next].results.empty()) ++next;
    originals.push_back(
        op.results.empty() ? next++ : (op.results[0] < producers.size() ? producers[op.results[0]] : kNone));
  }
  return originals;
}

}  // namespace

TiledMatching match_tiled_ops(const Program& a, const Program& b) {
  const check::TiledComparison tiled(a, b, {.assumes_copies = true});
  const Matching inner = match_ops(tiled.comparison);
  const std::vector<OpId> in_a = find_originals(a, tiled.a);
  const std::vector<OpId> in_b = find_originals(b, tiled.b);
  TiledMatching result{{std::vector(b.ops.size(), kNone), std::vector(a.ops.size(), kNone),
                        std::vector<bool>(b.ops.size()), std::vector<std::string>(b.ops.size())},
                       std::vector<std::size_t>(a.ops.size())};
  for (OpId id = 0; id < tiled.b.op_count(); ++id) {
    const OpId whole = tiled.tiles.tile_of()[id];
    if (whole != kNone && in_a[whole] != kNone && !tiled.b.ops[id].metadata.recomputed)
      ++result.tiles[in_a[whole]];
    const OpId match =
        inner.match_in_a[id] == kNone || !inner.change[id].empty() ? kNone : in_a[inner.match_in_a[id]];
    if (match == kNone || whole != kNone || in_b[id] == kNone || a.ops[match].name != b.ops[in_b[id]].name)
      continue;
    result.matching.match_in_a[in_b[id]] = match;
    result.matching.match_in_b[match] = in_b[id];
  }
  return result;
}

}  // namespace graphopt::diff
