#pragma once

// The graph that every planner works on: actions that read and make buffers.
//
// It is in SSA form. A view is no buffer: reading it reads its base. An in-place op ends the life of one
// buffer and makes the next in the same bytes, so each version of a storage is a buffer of its own.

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
  ActionId run = 0;  ///< Itself, or the run whose results it makes again.
  double seconds = 0;
  std::int64_t allocates = 0;  ///< Its buffers and its scratch.
  std::int64_t scratch = 0;    ///< Less the operand's bytes that an in-place run takes over.
  LinkBytes link;

  [[nodiscard]] bool is_run() const { return step.kind == Step::Kind::Run; }
  [[nodiscard]] bool is_fetch() const { return step.kind == Step::Kind::Fetch; }
  [[nodiscard]] bool copies_to_device() const { return is_fetch() || link.fetched > 0; }
};

struct Buffer {
  std::int64_t bytes = 0;  ///< 0 for a token, which only orders its readers after its run.
  ValueId tensor = kNone;  ///< kNone for a saved state of the random generator.
  ActionId run = kNone;    ///< This and the next two are the actions that can make it.
  ActionId replay = kNone;
  ActionId fetch = kNone;
  bool is_output = false;
};

/// A plan. It has each run once, and any number of replays and fetches. A read gets the latest copy of its
/// buffer, and a copy lives until its last read.
using Order = std::vector<ActionId>;

struct Graph {
  std::vector<Action> actions;  ///< The runs in the program's order, then their replays, then the fetches.
  std::vector<Buffer> buffers;
  ActionId runs = 0;
  FlatLists reads;  ///< By action, as are the next four.
  FlatLists makes;
  FlatLists after;   ///< Control dependencies: actions that must not come later.
  FlatLists before;  ///< The reverse of `after`.
  FlatLists
      clones;  ///< The nodes that a replay runs: its own, after those that rebuild overwritten operands.
  FlatLists readers;          ///< By buffer.
  FlatLists buffers_of;       ///< By tensor: the buffers that reading it needs.
  std::int64_t reserved = 0;  ///< For folded constants, which have no buffer.

  /// If the ordering is free, views, packs and small constants are folded: they get no action, and are put
  /// back when the plan is expanded. If it is fixed nothing is, so a run has the id of its node.
  enum class Folding : std::uint8_t { None, ToStart, ToFirstUse, ToOperands };
  std::vector<Folding> folding;  ///< By node.

  /// The runs alone, as the program has them.
  [[nodiscard]] Order program_order() const;
};

/// Also clears `replayable` and `copyable` on the tensors of `problem` for which the graph has no such
/// action.
Graph build_graph(Problem& problem, bool with_fetches);

/// Puts the folded nodes back, replays the views of remade tensors, and copies each fetched tensor to the
/// host after its run. `waits` pairs a position in `order` with a tensor that is held until just before it.
Schedule expand(const Problem& problem, const Graph& graph, const Order& order,
                const std::vector<std::pair<std::size_t, ValueId>>& waits = {});

/// The bytes in use during each step.
std::vector<std::int64_t> memory_of(const Graph& graph, const Order& order);
std::int64_t peak_of(const Graph& graph, const Order& order);
double seconds_of_runs(const Graph& graph);
double seconds_of_replays(const Graph& graph, const Order& order);

}  // namespace graphopt::plan
