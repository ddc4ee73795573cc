#pragma once

#include <random>

#include "support/text.hpp"
#include "tests/unit/testing.hpp"

namespace graphopt::testing {

/// Seeded training steps that the runtime can execute: views, writes in place, randomness, ops of several
/// results, shared weights, collectives, and ops without facts. Every matrix is 12 by 12.
class StepGenerator {
 public:
  explicit StepGenerator(unsigned seed) : random_(seed) {}

  unsigned below(std::size_t limit) { return static_cast<unsigned>(random_() % limit); }

  std::string step() {
    for (unsigned i = 8 + below(16); i > 0; --i) add_op(16);
    phase_ = "backward";
    for (unsigned i = 6 + below(12); i > 0; --i) add_op(32);
    const std::string outputs = fmt::format(R"("{}", "{}")", values_.back().name, any().name);
    phase_ = "update";
    for (const std::string weight : {"w0", "w1"}) {
      const Matrix gradient = add("aten.tanh.default", {recent()}, "", kPure);
      write("graphopt.sgd.default", fmt::format(R"("{}", "{}", "rate", null)", weight, gradient.name), "", "",
            R"("pure": true, "writes": [0], "update": {"parameter": 0, "gradient": 1})");
    }
    return fmt::format(
        R"({{"format": "graphopt", "version": 1, "inputs": [{{"name": "x", "type": "f32[12,12]"}},
        {{"name": "w0", "type": "f32[12,12]", "kind": "parameter"}}, {{"name": "w1", "type": "f32[12,12]", "kind": "parameter"}},
        {{"name": "s", "type": "f32[12,12]", "kind": "state"}}, {{"name": "rate", "type": "f32[]"}}], "ops": [{}], "outputs": [{}]}})",
        join(ops_, ",\n"), outputs);
  }

 private:
  struct Matrix {
    std::string name;
    std::string storage;
  };
  static constexpr const char* kPure = R"("pure": true, "fusion": "fusible")";
  static constexpr const char* kView = R"("pure": true, "views": [{"result": 0, "operand": 0}])";
  static constexpr const char* kInPlace =
      R"("pure": true, "views": [{"result": 0, "operand": 0}], "writes": [0])";
  static constexpr const char* kReplayable = R"("random": true, "replayable": true, "generator_bytes": 16)";

  Matrix any() { return values_[below(values_.size())]; }
  Matrix recent() { return values_[values_.size() - 1 - below(3)]; }

  void write(std::string_view op, const std::string& operands, const std::string& results,
             std::string_view attributes, std::string_view facts) {
    ops_.push_back(fmt::format(
        R"({{"op": "{}", "in": [{}], "out": [{}], "attrs": {{{}}}, "facts": {{{}}}, "phase": "{}", "scope": "net.{}"}})",
        op, operands, results, attributes, facts, phase_, ops_.size() / 3));
  }

  Matrix add(std::string_view op, const std::vector<Matrix>& operands, std::string_view attributes,
             std::string_view facts, std::initializer_list<std::string_view> more_types = {}) {
    const std::string name = fmt::format("v{}", ops_.size());
    std::vector<std::string> names;
    for (const Matrix& operand : operands) names.push_back('"' + operand.name + '"');
    std::string results = fmt::format(R"({{"name": "{}", "type": "f32[12,12]"}})", name);
    int slot = 0;
    for (const std::string_view type : more_types)
      results += fmt::format(R"(, {{"name": "{}_{}", "type": "{}"}})", name, ++slot, type);
    write(op, join(names), results, attributes, facts);
    return values_.emplace_back(
        Matrix{name, facts == kView || facts == kInPlace ? operands[0].storage : name});
  }

  void add_op(unsigned kinds) {
    const Matrix first = recent();
    const Matrix second = any();
    const bool are_apart =
        first.storage != second.storage;  // frameworks refuse a write that overlaps its source
    const unsigned kind = below(kinds);
    if (kind <= 1) {
      add("aten.t.default", {kind == 0 ? first : second}, "", kView);
    } else if (kind <= 3 && are_apart) {
      add(kind == 2 ? "aten.add_.Tensor" : "aten.sub_.Tensor", {first, second}, "", kInPlace);
      if (below(4) != 0 && first.name[0] == 'v')
        std::erase_if(values_, [&](const Matrix& old) { return old.name == first.name; });
    } else if (kind == 4) {
      add("aten.native_dropout.default", {first}, R"("p": 0.25, "train": true)", kReplayable,
          {"bool[12,12]"});
      masks_.push_back({values_.back().name + "_1", "mask"});
    } else if (kind == 5) {
      add("aten.native_layer_norm.default", {first}, R"("eps": 1e-5)", kPure, {"f32[12,1]", "f32[12,1]"});
    } else if (kind == 6) {
      add_awkward_op(first, second);
    } else if (kind <= 9) {
      add("aten.mm.default", {first, kind == 7 ? second : values_[below(2)]}, "",
          R"("pure": true, "fusion": "heavy", "flops": 1e6)");
    } else if (kind <= 12) {
      add(kind == 10 ? "aten.tanh.default" : "aten.sin.default", {first}, "", kPure);
    } else if (kind == 16 && !masks_.empty()) {
      add("aten.mul.Tensor", {first, masks_[below(masks_.size())]}, "", kPure);
    } else {
      add(kind % 2 == 0 ? "aten.add.Tensor" : "aten.tanh_backward.default",
          {first, kind % 2 == 0 ? second : add("aten.cos.default", {second}, "", kPure)}, "", kPure);
    }
  }

  void add_awkward_op(const Matrix& first, const Matrix& second) {
    const unsigned kind = below(5);
    if (kind == 0) add("aten.rand_like.default", {first}, "", R"("random": true, "shape_only": [0])");
    if (kind == 1) add("graphopt.all_reduce.default", {first}, "", R"("collective": true)");
    if (kind == 2) add("aten.cos.default", {first}, "", "");
    if (kind >= 3 && first.storage != second.storage)
      write("aten.copy_.default", fmt::format(R"("{}", "{}")", second.name, first.name), "", "",
            kind == 3 ? "" : R"("pure": true, "writes": [0])");
  }

  std::mt19937 random_;
  std::string phase_ = "forward";
  std::vector<std::string> ops_;
  std::vector<Matrix> values_{{"w0", "w0"}, {"w1", "w1"}, {"s", "s"}, {"x", "x"}};
  std::vector<Matrix> masks_;
};

}  // namespace graphopt::testing
