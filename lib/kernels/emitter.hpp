#pragma once

// Collects the kernels and the buffers of a program, one op after another.

#include <string>

#include "kernels/formula.hpp"

namespace graphopt::kernels {

/// Refuses a form of an op that has no kernel.
inline void require(bool holds, std::string_view form) {
  if (!holds) cannot_run("it has no kernel for {}", form);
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

  // Constraints on generated inputs, so that indices are in range and optimizer state is sensible.
  std::vector<BufferId> sources;  ///< The inputs from which these whole numbers come.
  Index limit = 0;                ///< If not 0, they index something of this size.
  enum class Start : std::uint8_t { Any, Exactly, Near } start = Start::Any;
  double start_value = 0;
};

class Emitter {
 public:
  View allocate(Buffer::Region region, Element element, const Dims& dims, const Dims& order = {});
  View scratch(const Dims& dims, Element element = Element::F32) {
    return allocate(Buffer::Region::Scratch, element, dims);
  }
  View constant(const std::vector<Index>& values);

  /// Checks that its views are within their buffers.
  void emit(Kernel kernel);

  void assign(const View& output, const Formula& formula);
  void assign(const Assignments& assignments) { emit(make_map(assignments)); }

  /// Reduces the axes in which the outputs have size 1, and the leading ones that they lack.
  void sum(const Assignments& assignments, double scale = 1);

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
  void scatter(const View& target, Index axis, const View& index, const View& source, bool adds);

  /// Draws from `stream`, or if that is absent from the generator, which then advances.
  void draw(const View& output, Sequence sequence, const View& stream);

  /// Sets how `view` is generated, if it is an input that the user does not give.
  void suggest(const View& view, Buffer::Start start, double value);

  std::int32_t op = 0;  ///< The one that is being lowered.
  std::vector<Kernel> kernels;
  std::vector<Buffer> buffers;
  View generator = allocate(Buffer::Region::Resident, Element::I64, {});
  View status = allocate(Buffer::Region::Resident, Element::I32, {});  ///< 1 + an op that had a bad index.

 private:
  void limit_indices(const View& index, Index limit);
};

}  // namespace graphopt::kernels
