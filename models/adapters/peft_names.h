#pragma once

// What PEFT calls an adapter's files and tensors.

#include <string>

namespace spillway {

constexpr const char* kAdapterConfigFile = "adapter_config.json";
constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

constexpr const char* kPeftPrefix = "base_model.model.";
// After a table's name. In spite of theirs, PEFT puts these rows in the place of the base's.
constexpr const char* kPeftTokenRows = ".token_adapter.trainable_tokens_delta";
// Where both tensors of a layer's experts are adapted, the second's adapter wraps the first's, which then has this.
constexpr const char* kPeftInner = ".base_layer";

// Ours, in the metadata of the weights: the fingerprint of the base's tensors, and the run's flags that shaped them.
constexpr const char* kBaseTensorsKey = "spillway_base";
constexpr const char* kBaseCodesKey = "spillway_base_dtype";
constexpr const char* kPrecisionKey = "spillway_precision";

// The name of a module or tensor once transformers has loaded it.
inline std::string loaded_name(std::string name) {
  const std::string stored = ".block_sparse_moe";
  const size_t at = name.find(stored);
  return at == std::string::npos ? name : name.replace(at, stored.size(), ".mlp");
}

// Without the last part.
inline std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

}  // namespace spillway
