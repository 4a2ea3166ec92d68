#include "workload.hpp"

#include <algorithm>

#include "options.hpp"

namespace bench {
namespace {

struct Model {
  std::string_view name;
  std::string_view matrices;
  int64_t layers = 1;
  int64_t experts = 0;
};

constexpr Model kModels[] = {
    {"gpt2-block", "2304x768,768x768,3072x768,768x3072"},
    {"small-many", "256x64x512,256x128x128"},
    {"llama3-8b", "2x4096x4096,2x1024x4096,2x14336x4096,4096x14336", 32},
    {"moe", "2x2048x7168,7168x2048", 58, 256},
};

std::vector<std::vector<int64_t>> shapes_of(const Model& model) {
  std::vector<std::vector<int64_t>> shapes;
  for (const std::string_view part : split(model.matrices, ',')) {
    const std::vector<std::string_view> sides = split(part, 'x');
    if (sides.size() != 2 && sides.size() != 3) {
      throw UsageError("the workload '" + std::string(part) +
                       "' is not gpt2-block, small-many, llama3-8b, moe or [COUNTx]ROWSxCOLUMNS");
    }
    const int64_t count =
        sides.size() == 3 ? parse_number(sides[0], "a matrix's count", 1, MUON_MAX_PARAMS) : 1;
    std::vector<int64_t> shape{parse_number(sides[sides.size() - 2], "a row count", 1, INT32_MAX),
                               parse_number(sides.back(), "a column count", 1, INT32_MAX)};
    if (model.experts > 0) shape.insert(shape.begin(), model.experts);
    shapes.insert(shapes.end(), count, shape);
  }
  return shapes;
}

}  // namespace

std::vector<Parameter> parameters_of(const std::string& workload, int64_t layers) {
  const Model* const known = std::ranges::find(kModels, workload, &Model::name);
  const Model model = known != std::end(kModels) ? *known : Model{"", workload};
  const std::vector<std::vector<int64_t>> shapes = shapes_of(model);
  if (layers == 0) layers = model.layers;
  if (layers * std::ssize(shapes) > MUON_MAX_PARAMS) {
    throw UsageError("the workload has " + std::to_string(layers * std::ssize(shapes)) +
                     " parameters, and the limit is " + std::to_string(MUON_MAX_PARAMS));
  }
  std::vector<Parameter> parameters;
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (size_t index = 0; index < shapes.size(); ++index) {
      parameters.push_back(
          {"layers." + std::to_string(layer) + "." + std::to_string(index), shapes[index]});
    }
  }
  return parameters;
}

}  // namespace bench
