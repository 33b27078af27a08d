#include "tests/support/expected.h"

#include "runtime/io/safetensors_reader.h"
#include "tests/support/files.h"

namespace spillway::test {

Tensors expected_of(const std::string& model, const std::string& prefix) {
  const SafetensorsReader file(fixture("models/" + model + "/expected.safetensors"));
  Tensors tensors;
  for (const StoredTensor& tensor : file.tensors()) {
    if (tensor.name.starts_with(prefix)) tensors[tensor.name.substr(prefix.size())] = file.read_all(tensor.name);
  }
  return tensors;
}

Table joined(const Tensors& tensors) {
  std::vector<float> all;
  for (const auto& [name, values] : tensors) all.insert(all.end(), values.begin(), values.end());
  return Table(all);
}

}  // namespace spillway::test
