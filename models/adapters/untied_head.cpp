#include "models/adapters/untied_head.h"

#include <nlohmann/json.hpp>

namespace spillway {
namespace {

class Copies final : public TensorSource {
 public:
  Copies(std::shared_ptr<const TensorSource> stored, std::map<std::string, std::string> copies)
      : stored_(std::move(stored)), copies_(std::move(copies)) {}

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    stored_->read(copies_.contains(name) ? copies_.at(name) : name, first, out);
  }

 private:
  std::shared_ptr<const TensorSource> stored_;
  std::map<std::string, std::string> copies_;
};

}  // namespace

ModelFiles with_untied_head(ModelFiles files) {
  const Json source = files.config();
  nlohmann::json config = source.value();
  config["tie_word_embeddings"] = false;
  if (source["text_config"].is_set()) config["text_config"]["tie_word_embeddings"] = false;
  files.set(kConfigFile, config.dump(2) + "\n");
  return files;
}

std::map<std::string, std::string> copies_for_head(const TensorNames& names) {
  std::map<std::string, std::string> copies = {{names.head + ".weight", names.embedding + ".weight"}};
  for (const auto& [kept, twin] : names.tied_biases) copies[twin] = kept;
  return copies;
}

std::shared_ptr<const TensorSource> with_copies(std::shared_ptr<const TensorSource> stored,
                                                std::map<std::string, std::string> copies) {
  return std::make_shared<Copies>(std::move(stored), std::move(copies));
}

}  // namespace spillway
