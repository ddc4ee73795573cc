#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace graphopt::plan {

/// A flow network. Vertices are numbered from zero, and the source and the sink come after them.
class Network {
 public:
  using Vertex = std::uint32_t;
  static constexpr double kInfinite = std::numeric_limits<double>::infinity();

  explicit Network(std::size_t vertices) : source_(static_cast<Vertex>(vertices)) {}

  [[nodiscard]] Vertex source() const { return source_; }
  [[nodiscard]] Vertex sink() const { return source_ + 1; }
  void add_edge(Vertex from, Vertex to, double capacity);

  /// For each vertex, whether it is on the sink's side of the minimum cut that is nearest the sink.
  /// Some cut must be finite.
  [[nodiscard]] std::vector<bool> sink_side() const;

 private:
  struct Edge {
    Vertex from;
    Vertex to;
    double capacity;
  };
  Vertex source_;
  std::vector<Edge> edges_;
};

}  // namespace graphopt::plan
