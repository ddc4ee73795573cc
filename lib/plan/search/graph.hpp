#pragma once

// The problem as the search sees it: actions that read and make buffers, with views folded away.

#include <cstdint>
#include <vector>

#include "plan/schedule.hpp"
#include "support/flat_lists.hpp"

namespace graphopt::plan {

using ActionId = std::uint32_t;
using BufferId = std::uint32_t;

/// Running a node, replaying it, or fetching a tensor from the host.
struct Action {
  Step step;
  ActionId run = 0;  ///< Itself, or the run that it comes after.
  double seconds = 0;
  std::int64_t allocates = 0;  ///< Its buffers and its scratch.
  std::int64_t scratch = 0;

  [[nodiscard]] bool is_run() const { return step.kind == Step::Kind::Run; }
  [[nodiscard]] bool is_fetch() const { return step.kind == Step::Kind::Fetch; }
};

struct Buffer {
  std::int64_t bytes = 0;
  ActionId run = kNone;  ///< This and the next two are the actions that can make it.
  ActionId replay = kNone;
  ActionId fetch = kNone;
  bool is_output = false;
};

/// A plan. It has each run once, and any number of replays and fetches. A read gets the latest copy of its
/// buffer, and a copy lives until its last read.
using Order = std::vector<ActionId>;

struct Graph {
  std::vector<Action> actions;  ///< The runs come first, in the program's order.
  std::vector<Buffer> buffers;
  ActionId runs = 0;
  FlatLists reads;  ///< By action, as are the next three.
  FlatLists makes;
  FlatLists after;  ///< Actions that must not come later, though it reads nothing of theirs.
  FlatLists before;
  FlatLists readers;          ///< By buffer.
  std::int64_t reserved = 0;  ///< For small constants, which have no buffer.

  /// Nodes that are no action: views, packs and small constants, which run when they are needed.
  enum class Placing : std::uint8_t { Planned, OnDemand, WithItsOperands };
  std::vector<Placing> placing;  ///< By node.
  FlatLists behind;              ///< By tensor: the buffers that reading it needs.
};

/// Withdraws from `problem` the replays that the search cannot account for.
Graph lower(Problem& problem, bool with_fetches);

/// Puts the nodes that are no action back, and a copy to the host after the run of each fetched tensor.
/// `waits` pairs a position in `order` with a tensor that is held until just before it.
Schedule expand(const Problem& problem, const Graph& graph, const Order& order,
                const std::vector<std::pair<std::size_t, ValueId>>& waits = {});

/// The bytes in use during each step.
std::vector<std::int64_t> memory_of(const Graph& graph, const Order& order);
std::int64_t peak_of(const Graph& graph, const Order& order);
double seconds_of_replays(const Graph& graph, const Order& order);

}  // namespace graphopt::plan
