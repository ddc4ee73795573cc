#pragma once

// Collects the kernels and the buffers of a program, one op after another.

#include <optional>
#include <string>

#include "kernels/formula.hpp"
#include "kernels/suggestions.hpp"

namespace graphopt::kernels {

/// What the statistics of a tensor, and the factors that scale it, are held in.
inline Element precision_for(Element element) { return element == Element::F64 ? element : Element::F32; }

/// Refuses a form of an op that has no kernel.
inline void require(bool holds, std::string_view form) {
  if (!holds) cannot_run("the op has no kernel for {}", form);
}

struct Buffer {
  enum class Region : std::uint8_t {
    Resident,  ///< Inputs, constants and the runtime's own few words.
    Arena,
    Scratch,  ///< It lasts for one op.
    Host,
  };
  Region region = Region::Arena;
  Index bytes = 0;
  std::string contents;  ///< Of a constant.

  std::optional<std::string> known;  ///< What a small buffer holds at this point, if no input decides that.
  Suggestion suggestion;
};

class Emitter {
 public:
  View allocate(Buffer::Region region, Element element, const Dims& dims, const Dims& order = {});
  View scratch(const Dims& dims, Element element = Element::F32) {
    return allocate(Buffer::Region::Scratch, element, dims);
  }
  View constant(const std::vector<Index>& values);
  View real_constant(const std::vector<double>& values);
  void set_contents(BufferId buffer, std::string contents);

  /// 0, 1, 2 and so on, in scratch memory.
  View iota(Index count, Element element = Element::I64);

  /// The elements of a small tensor that is computed from constants and shapes alone.
  [[nodiscard]] std::optional<std::vector<double>> known_values(const View& view) const;

  /// Checks that its views are within their buffers.
  void emit(Kernel kernel);

  void assign(const View& output, const Formula& formula);
  void assign(const Assignments& assignments) { emit(make_map(assignments)); }

  /// Reduces the axes in which the outputs have size 1, and the leading ones that they lack.
  void reduce(const Assignments& assignments, Reduction reduction, double scale = 1);
  void sum(const Assignments& assignments, double scale = 1) { reduce(assignments, Reduction::Sum, scale); }

  // `assign` and `sum`, into new scratch memory.
  View computed(const Formula& formula, const Dims& dims, Element element = Element::F32);
  View summed(const Formula& terms, const Dims& dims, Element element = Element::F32, double scale = 1);

  /// `view` if it is contiguous and of that type, and otherwise a copy that is.
  View contiguous(const View& view, Element element);

  /// A view if the strides allow, and otherwise a copy, so the result must not be written.
  View reshape(const View& view, const Dims& dims);

  /// Each lookup moves through `source` along one axis, at whose start `source` must be. The views
  /// broadcast to the shape of the output.
  struct Lookup {
    View index;
    Index limit;
    Index stride;
  };
  void gather(const View& output, const View& source, const std::vector<Lookup>& lookups, bool wraps = false);
  void scatter(const View& target, Index axis, const View& index, const View& source, Reduction reduction);

  /// Notes, for made-up inputs, that these whole numbers index something of that size.
  void limit_indices(const View& index, Index limit);

  /// Draws from `stream`, or if that is absent from the generator, which then advances.
  void draw(const View& output, Sequence sequence, const View& stream);

  /// A stream number of its own, for draws that a gradient must repeat. `draw` takes it as `stream`.
  void draw_seed(const View& seed, const View& stream);

  /// Another stream, unrelated to those that follow `seed`.
  View substream(const View& seed, Index number) {
    return computed(seed + static_cast<double>((number + 1) << 40), {}, Element::I64);
  }

  void draw_normal(const View& output, const Formula& mean, const Formula& deviation, const View& stream);

  /// Sets how `view` is generated, if it is an input that the user does not give.
  void suggest(const View& view, Suggestion::Range range);

  std::int32_t op = 0;  ///< The one that is being lowered.
  std::uint32_t stacks = 0;
  std::vector<Kernel> kernels;
  std::vector<Buffer> buffers;
  View generator = allocate(Buffer::Region::Resident, Element::I64, {});
  View status = allocate(Buffer::Region::Resident, Element::I32, {});  ///< 1 + an op that had a bad index.
};

/// Constant folding: updates what is `known` of the buffers that `kernel` writes.
void fold(Kernel kernel, std::vector<Buffer>& buffers);

}  // namespace graphopt::kernels
