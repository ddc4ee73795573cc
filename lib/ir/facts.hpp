#pragma once

// What an op does. Analyses, planners and the proof ask these facts, never an op's name.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/ids.hpp"
#include "support/thin_vector.hpp"

namespace graphopt {

/// What an op touches besides its operands and results.
enum class Effect : std::uint8_t {
  Unknown,     ///< Neither known nor declared: it may draw, communicate, and write any operand.
  Pure,        ///< Nothing. It may still write the operands listed in `Facts::writes`.
  Random,      ///< Advances the random generator.
  Collective,  ///< Talks to other ranks.
  Ordered,     ///< Some other side effect, such as printing.
  Input,       ///< Only declares an input of the program.
  Output,      ///< Only declares an output of the program.
};

/// The few kinds of op that analyses need to tell apart.
enum class OpKind : std::uint8_t {
  Other,
  Gradient,       ///< A framework's gradient op.
  OnesLike,       ///< Ones in the shape of operand 0: how a backward pass starts.
  Sum,            ///< Adds any number of tensors: how gradients accumulate.
  Reshape,        ///< Result 0 has as many elements as operand 0.
  Select,         ///< Returns positions, which a rounding difference could change; it is never run twice.
  Pack,           ///< Makes a tuple that refers to its operands.
  Unpack,         ///< Returns members of tuple operand 0, from `Facts::first_member` on.
  Copy,           ///< Result 0 is operand 0 in new storage.
  ToHost,         ///< A copy into host memory.
  ToDevice,       ///< A copy back from it.
  Store,          ///< Copies operand 0 over operand 1, which is an input that is not on the device.
  Wait,           ///< Holds operand 0, and later ops, until any transfer from or into it has ended.
  Fence,          ///< Does nothing, but later readers of operand 0 wait for it.
  Assert,         ///< Ends the step if a condition fails, and otherwise does nothing.
  ShapeOf,        ///< Returns the shape of operand 0.
  OfShape,        ///< Fills a tensor whose shape is its last operand.
  SaveGenerator,  ///< Returns the random generator's state, and leaves it as it is.
  Boundary,  ///< The caller's code between the forward and the backward pass. What follows may run twice.
};

/// What a collective leaves on every rank, where that is known.
enum class Exchange : std::uint8_t { None, Sum, Mean, Gather };

/// How a fusing compiler sees an op.
enum class Fusion : std::uint8_t { Other, Fusible, Constant, Heavy };

/// How a convolution's kernel works on a CPU, which decides its scratch.
enum class KernelKind : std::uint8_t {
  Unknown,
  Unfolds,   ///< It builds a matrix with a column for each window (im2col).
  Reorders,  ///< It copies its tensors to and from blocked layouts.
};

struct Alias {
  Slot result = 0;
  Slot operand = 0;
  bool operator==(const Alias&) const = default;
};

/// The operands of an optimizer op.
struct Update {
  Slot parameter = 0;
  Slot gradient = 0;
};

struct Facts {
  Effect effect = Effect::Unknown;
  OpKind kind = OpKind::Other;
  Fusion fusion = Fusion::Other;
  KernelKind kernel = KernelKind::Unknown;
  ThinVector<Alias> views;      ///< Results that share an operand's storage.
  ThinVector<Alias> reuses;     ///< Results that the executor builds over an operand that dies here.
  ThinVector<Slot> writes;      ///< Operands changed in place.
  ThinVector<Slot> statistics;  ///< Running statistics: operands that only their own next values depend on.
  ThinVector<Slot> next_statistics;  ///< Those next values, of an op that does not update them in place.
  ThinVector<Slot> shape_only;       ///< Operands whose contents are not read.
  ThinVector<Slot>
      unreliable;  ///< Results that may not be what their types say, so no added op may touch them.
  ThinVector<std::vector<std::int64_t>> dim_orders;  ///< By result: its axes in memory, if not row-major.
  bool commutes = false;                             ///< Its two operands may change places.
  bool is_in_test_mode = false;
  bool uses_tf32 = false;   ///< It multiplies float32 operands on tensor cores.
  bool needs_wait = false;  ///< Of a transfer: only a `Wait` op orders later ops after it.
  bool streams = false;     ///< Of a transfer: its other end is an input that is kept off the device.
  Slot first_member = 0;
  Slot mask = kNone;  ///< Of a random op: the result from which result 0 can be rebuilt without drawing.
  bool replayable = false;           ///< Of a random op: the same generator state gives the same results.
  std::int64_t generator_bytes = 0;  ///< The size of that state.
  Slot generator = kNone;  ///< Of a random op: a saved state, from which it draws in place of the generator.
  std::optional<Update> update;
  Exchange exchange = Exchange::None;
  std::int64_t ranks = 0;            ///< Of an exchange, if it says how many take part.
  std::string group;                 ///< Which they are; empty for all.
  ThinVector<std::int64_t> lengths;  ///< Of a dynamic vector that it makes, at each stage of a ramp.
  double flops = 0;
  std::optional<double> bytes;  ///< Read and written, where that is not the size of its operands and results.
  std::optional<double> seconds;   ///< Overrides the cost model.
  std::int64_t scratch_bytes = 0;  ///< What its kernel holds while it runs, beside its results.
  float flops_growth = 1;          ///< From the file's example sizes to the bound ones, as is the next.
  float bytes_growth = 1;

  [[nodiscard]] bool may_write(Slot operand) const {
    return effect == Effect::Unknown || has(writes, operand);
  }
  [[nodiscard]] bool is_statistic(Slot operand) const { return has(statistics, operand); }
  [[nodiscard]] bool is_next_statistic(Slot result) const {
    return has(next_statistics, result) || is_statistic(viewed_by(result));
  }
  [[nodiscard]] bool reads_contents(Slot operand) const { return !has(shape_only, operand); }
  [[nodiscard]] bool leaves_device() const { return kind == OpKind::ToHost || kind == OpKind::Store; }
  [[nodiscard]] bool is_transfer() const { return leaves_device() || kind == OpKind::ToDevice; }
  [[nodiscard]] bool is_copy() const {
    return kind == OpKind::Copy || kind == OpKind::ToHost || kind == OpKind::ToDevice;
  }

  /// The operand whose storage `result` shares, or kNone.
  [[nodiscard]] Slot viewed_by(Slot result) const {
    if (kind == OpKind::Unpack) return 0;
    const auto view = std::ranges::find(views, result, &Alias::result);
    return view == views.end() ? kNone : view->operand;
  }

 private:
  static bool has(const ThinVector<Slot>& slots, Slot slot) { return std::ranges::count(slots, slot) > 0; }
};

}  // namespace graphopt
