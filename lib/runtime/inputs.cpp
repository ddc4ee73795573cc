#include "runtime/inputs.hpp"

#include <numbers>

#include "kernels/bodies.hpp"

namespace graphopt::runtime {
namespace {

Tensor zeros(Element element, const kernels::Dims& dims) {
  const Type type = Type::tensor(element, dims);
  return {type, std::string(static_cast<std::size_t>(type.bytes()), '\0')};
}

/// Made-up values are uniform from `low` to `high`.
std::pair<double, double> range_for(const Value& value, const View& view, const Buffer& buffer) {
  const auto around = [](double middle, double deviation) {
    return std::pair(middle - deviation * std::numbers::sqrt3, middle + deviation * std::numbers::sqrt3);
  };
  const auto& [range, is_factor, limit, sources] = buffer.suggestion;
  // A fraction is for a real number, and would only become 0.
  if (range && (is_float(view.element) || range->low == std::trunc(range->low)))
    return {range->low, range->high};
  if (!is_float(view.element)) {
    if (limit > 0) return {0, static_cast<double>(limit)};
    return around(value.origin == Origin::State ? 0 : 1, 0);  // a counter, or a mask that hides nothing
  }
  if (value.origin == Origin::State) return {0.5, 1.5};  // it may be a variance
  if (value.origin != Origin::Parameter) return around(0, 1);
  if (view.rank < 2 || view.elements() == 0) return is_factor ? around(1, 0.05) : around(0, 0.1);
  // Scaled by the fan-in, which is all axes but the first, except in Paddle's matrices.
  const Index fan_in = std::max(view.rank == 2 ? view.dims[0] : 1, view.elements() / view.dims[0]);
  return around(0, 1 / std::sqrt(static_cast<double>(fan_in)));
}

Tensor make_up(const Value& value, const View& view, const Buffer& buffer, std::uint64_t seed) {
  std::uint64_t key = kernels::scramble(seed);
  for (const char letter : value.name) key = kernels::scramble(key + static_cast<unsigned char>(letter));
  Tensor tensor = zeros(view.element, view.shape());
  const View elements = view_of(tensor);
  const auto [low, high] = range_for(value, view, buffer);
  for (Index i = 0; i < elements.dims[0]; ++i)
    kernels::store(elements, i, low + (high - low) * kernels::uniform(key, i));
  return tensor;
}

void load(const std::string& name, const Tensor& tensor, const View& view, Executor& machine) {
  const Type wanted = Type::tensor(view.element, view.shape());
  const Element given = tensor.type.element;
  const bool is_as_wanted =
      given == view.element || (given == Element::U16 && view.element == Element::BF16);  // as NumPy holds it
  const bool converts = kernels::is_supported(given) && is_float(given) == is_float(view.element);
  const bool fits =
      tensor.type.dims == wanted.dims || (tensor.type.elements() == 1 && wanted.elements() == 1);
  if (!fits || !(is_as_wanted || converts))
    fail("the input '{}' is {}, but {} is given", name, to_string(wanted), to_string(tensor.type));
  if (is_as_wanted) return machine.write(view, tensor);
  Tensor converted = zeros(view.element, view.shape());
  const View from = view_of(tensor);
  const View to = view_of(converted);
  for (Index i = 0; i < to.dims[0]; ++i) kernels::store(to, i, kernels::load<double>(from, i));
  machine.write(view, converted);
}

}  // namespace

View view_of(const Tensor& tensor) {
  View view = kernels::dense_view(0, tensor.type.element, {tensor.type.elements()});
  view.data = const_cast<char*>(tensor.bytes.data());
  return view;
}

std::vector<std::string> make_up_inputs(const Program& program, const Executable& executable,
                                        std::uint64_t seed, Tensors& tensors, int rank) {
  const std::uint64_t own_seed = seed + kernels::scramble(static_cast<std::uint64_t>(rank));
  Tensor generator = zeros(Element::I64, {});
  kernels::store(view_of(generator), 0, static_cast<Index>(kernels::scramble(own_seed) >> 1));
  tensors.try_emplace(std::string(kGeneratorName), std::move(generator));
  std::vector<std::string> names;
  for (const ValueId input : program.inputs) {
    const Value& value = program.values[input];
    const View& view = executable.values[input];
    if (!view || tensors.contains(value.name) || value.name.starts_with("graphopt.") ||
        !executable.buffers[view.buffer].contents.empty())
      continue;
    tensors[value.name] =
        make_up(value, view, executable.buffers[view.buffer], value.persistent ? seed : own_seed);
    names.push_back(value.name);
  }
  return names;
}

void load_inputs(const Program& program, const Tensors& tensors, Executor& machine) {
  const auto load_named = [&](const std::string& name, const View& view) {
    if (const auto found = tensors.find(name); view && found != tensors.end())
      load(name, found->second, view, machine);
  };
  for (const ValueId input : program.inputs)
    load_named(program.values[input].name, machine.executable().values[input]);
  load_named(std::string(kGeneratorName), machine.executable().generator);
}

NamedTensors read_results(const Program& program, const Executor& machine) {
  const Executable& executable = machine.executable();
  NamedTensors results;
  const auto add = [&](std::string name, const View& view) {
    if (view) results.emplace_back(std::move(name), machine.read(view));
  };
  for (const Output& output : program.outputs)
    add(std::string(kOutputPrefix) + output.name, executable.values[output.value]);
  for (const ValueId input : program.inputs) {
    if (program.values[input].persistent) add(program.values[input].name, executable.values[input]);
  }
  add(std::string(kGeneratorName), executable.generator);
  return results;
}

}  // namespace graphopt::runtime
