#include "frameworks/named_lengths.hpp"

#include <numeric>
#include <utility>

#include "frameworks/framework.hpp"
#include "frameworks/shape_inference.hpp"
#include "ir/sizing.hpp"
#include "support/text.hpp"

namespace graphopt {
namespace {

/// For a dimension that is not bound. Strides and counts of heads mostly divide it.
constexpr std::int64_t kAnyLength = 1920;

/// A dynamic dimension of an input.
struct Dimension {
  bool is_empty = false;  ///< Of a tensor with no elements, which is there to bind a size.
  std::size_t axis = 0;
  ValueId input = kNone;
  auto operator<=>(const Dimension&) const = default;
};

Type with_formulas(Type type, const Inferred& value) {
  for (std::size_t axis = 0; axis < type.dims.size() && axis < value.dims.size(); ++axis) {
    if (type.dims[axis] != kDynamic || !type.is_tensor()) continue;
    type.symbols.resize(type.dims.size());
    const std::optional<Extent> length = value.dims[axis].extent();
    type.symbols[axis] = length ? length->formula() : "";
  }
  for (std::size_t i = 0; i < type.members.size() && i < value.members.size(); ++i)
    type.members[i] = with_formulas(type.members[i], value.members[i]);
  return type;
}

Program name_by(Program program, const InputLengths& length) {
  const std::vector<Inferred> values = infer_formulas(program, length);
  for (ValueId id = 0; id < values.size(); ++id) {
    if (const Type type = with_true_ones(program.type_of(id), values[id]); type.is_dynamic())
      program.values[id].type = program.types.intern(with_formulas(type, values[id]));
  }
  program.has_inferred_names = true;
  return program;
}

class Unifier {
 public:
  explicit Unifier(const Program& program) {
    for (const ValueId input : program.inputs) {
      const Integers& dims = program.type_of(input).dims;
      for (std::size_t axis = 0; axis < dims.size() && primal_output(program, input) == kNone; ++axis) {
        if (dims[axis] == kDynamic)
          dimensions_[own_name(program, input, axis)] = {std::ranges::count(dims, 0) > 0, axis, input};
      }
    }
  }

  /// Makes two products equal, if one is a dimension or both have as many. The later dimension gives way.
  void unify(const Extent& first, const Extent& second) {
    Extent a = substituted(first);
    Extent b = substituted(second);
    Extent common{std::gcd(a.number, b.number)};
    std::ranges::set_intersection(a.symbols, b.symbols, std::back_inserter(common.symbols));
    a = a / common;
    b = b / common;
    if (!is_of_inputs(a) || !is_of_inputs(b)) return;
    const auto by_dimension = [&](const std::string& symbol) {
      return dimensions_.at(Shortened(symbol).name);
    };
    if (a.number == b.number && a.symbols.size() == b.symbols.size()) {
      std::ranges::sort(a.symbols, {}, by_dimension);
      std::ranges::sort(b.symbols, {}, by_dimension);
      for (std::size_t i = 0; i < a.symbols.size(); ++i) {
        const auto [early, late] = std::ranges::minmax(a.symbols[i], b.symbols[i], {}, by_dimension);
        Shortened shorter(early);
        Shortened longer(late);
        if (longer.by > shorter.by) std::swap(shorter, longer);
        shorter.by -= longer.by;
        define(longer.name, {1, {shorter.symbol()}});
      }
      return;
    }
    if (b.number == 1 && b.symbols.size() == 1) std::swap(a, b);
    if (a.number == 1 && a.symbols.size() == 1) define(a.symbols[0], b);
  }

  void define(const std::string& name, const Extent& given) {
    const Extent length = substituted(given);
    if (!dimensions_.contains(name) || !is_of_inputs(length) || equal.contains(name) ||
        std::ranges::count(symbols_in(length.formula()), name) > 0)
      return;
    equal[name] = length;
    for (auto& [other, each] : equal) each = substituted(each);
  }

  /// Whether a dimension and what it is said to equal have different bound sizes.
  [[nodiscard]] bool contradicts(const Bindings& bound) const {
    return std::ranges::any_of(equal, [&](const auto& each) {
      const std::optional<std::int64_t> size = evaluate(each.second.formula(), bound);
      return size && bound.contains(each.first) && *size != bound.at(each.first);
    });
  }

  EqualLengths equal;

 private:
  [[nodiscard]] Extent substituted(const Extent& extent) const {
    Extent result{extent.number};
    for (const std::string& symbol : extent.symbols) {
      const Shortened own(symbol);
      Extent factor = equal.contains(own.name) ? equal.at(own.name) : Extent{1, {own.name}};
      if (own.by != 0) {
        const bool is_one_symbol = factor.number == 1 && factor.symbols.size() == 1;
        Shortened both(is_one_symbol ? factor.symbols[0] : own.name);
        both.by += own.by;
        factor = {1, {both.symbol()}};
      }
      result = result * factor;
    }
    return result;
  }

  [[nodiscard]] bool is_of_inputs(const Extent& extent) const {
    return !extent.is_static() && std::ranges::all_of(extent.symbols, [&](const std::string& name) {
      return dimensions_.contains(Shortened(name).name);
    });
  }

  std::map<std::string, Dimension> dimensions_;
};

}  // namespace

std::string own_name(const Program& program, ValueId input, std::size_t axis) {
  return fmt::format("{}.{}", program.values[input].name, axis);
}

Bindings bound_lengths(const Program& program) {
  Bindings bound = program.bindings;
  for (const ValueId input : program.inputs) {
    const Integers& sizes = program.sized_type_of(input).dims;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      if (program.type_of(input).dims[axis] == kDynamic && sizes[axis] != kDynamic)
        bound.emplace(own_name(program, input, axis), sizes[axis]);
    }
  }
  return bound;
}

bool lacks_names(const Program& program) {
  return framework_of(program).tiles.checked_lengths != nullptr && !program.has_inferred_names &&
         std::ranges::any_of(program.values,
                             [&](const Value& value) { return program.types[value.type].is_dynamic(); });
}

EqualLengths find_checked_lengths(const Program& program) {
  const Program named = name_lengths(program, {});
  const std::vector<OpId> producers = named.producers();
  Unifier unifier(program);
  for (const Op& op : named.ops) {
    const auto lengths = framework_of(named).tiles.checked_lengths(named, producers, op);
    if (lengths && lengths->first.number == 1 && lengths->first.symbols.size() == 1)
      unifier.define(lengths->first.symbols[0], lengths->second);
  }
  return unifier.equal;
}

EqualLengths find_equal_lengths(const Program& program) {
  if (EqualLengths checked = find_checked_lengths(program); !checked.empty()) return checked;
  // At fixed sizes, a broadcast of two lengths has the formula of one of them, so every op has its rule.
  const Program named = name_by(program, [&](ValueId input, std::size_t axis) {
    const std::int64_t bound = program.sized_type_of(input).dims[axis];
    return Size::named(own_name(program, input, axis), bound == kDynamic ? kAnyLength : bound);
  });
  const std::vector<OpId> producers = named.producers();
  const Bindings bound = bound_lengths(program);
  Unifier unifier(program);
  for (const Op& op : named.ops) {
    for (const auto& [first, second] : find_unequal_lengths(named, producers, op)) {
      const EqualLengths before = unifier.equal;
      unifier.unify(first, second);
      if (unifier.contradicts(bound)) unifier.equal = before;
    }
  }
  return unifier.equal;
}

Program name_lengths(const Program& program, const EqualLengths& equal) {
  const auto length = [&](ValueId input, std::size_t axis) {
    const std::string name = own_name(program, input, axis);
    const Size size = Size::named(name, kDynamic);
    return equal.contains(name) ? size.spelt_as(equal.at(name)) : size;
  };
  return name_by(program, length);
}

Program forget_names(Program program) {
  if (!std::exchange(program.has_inferred_names, false)) return program;
  for (Value& value : program.values)
    value.type = program.types.intern(without_formulas(program.types[value.type]));
  return program;
}

}  // namespace graphopt
