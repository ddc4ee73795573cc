// Loaded into a Python process that has imported Paddle, this writes one JSON line for each op that Paddle
// has registered. Paddle's wheel has no copy of its op definitions, and its Python API shows few of them.

#include <fstream>
#include <map>
#include <string>

#include <nlohmann/json.hpp>
#include <paddle/fluid/pir/dialect/operator/interface/op_yaml_info.h>
#include <paddle/fluid/pir/dialect/operator/interface/vjp.h>
#include <paddle/pir/include/core/ir_context.h>
#include <paddle/pir/include/core/op_info.h>
#include <paddle/pir/include/core/op_trait.h>

extern "C" void write_op_definitions(const char* path) {
  const auto& registered = pir::IrContext::Instance()->registered_op_info_map();
  std::ofstream file(path);
  for (const auto& [name, info] : std::map<std::string, pir::OpInfo>(registered.begin(), registered.end())) {
    const auto* definition = info.GetInterfaceImpl<paddle::dialect::OpYamlInfoInterface>();
    if (definition == nullptr) continue;
    const auto [operands, attributes, results, runtime, original_name] = definition->get_op_info_(name);
    nlohmann::json op = {{"name", name},
                         {"side_effect", info.HasTrait<pir::SideEffectTrait>()},
                         {"is_differentiable", info.HasInterface<paddle::dialect::VjpInterface>()},
                         {"has_kernel", !runtime.kernel_func.empty()},
                         {"infer_meta", runtime.infer_meta_func},
                         {"infer_meta_arguments", runtime.infer_meta_param},
                         {"in_place", runtime.inplace},
                         {"views", runtime.view}};
    for (const auto& operand : operands) {
      op["operands"].push_back(operand.name);
      if (operand.no_need_buffer) op["shape_only"].push_back(operand.name);
    }
    for (const auto& attribute : attributes) {
      op["attributes"].push_back(attribute.name);
      op["types"][attribute.name] = attribute.type_name;
    }
    for (const auto& result : results) {
      op["results"].push_back(result.name);
      if (result.intermediate || result.optional) op["auxiliary"].push_back(result.name);
    }
    file << op << '\n';
  }
}
