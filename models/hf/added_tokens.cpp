#include "models/hf/added_tokens.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "models/hf/config.h"
#include "models/hf/config_values.h"
#include "runtime/host/parallel.h"

namespace spillway {
namespace {

using Row = std::vector<float>;

// One member of a file's object, without building the rest, which in a tokenizer is large. A broken file has none:
// rows of ids need no tokenizer, and text gets the tokenizer's own message.
nlohmann::json member_of(const ModelFiles& files, const std::string& name, const std::string& key) {
  if (!files.has(name)) return {};
  const auto keeps = [&](int depth, nlohmann::json::parse_event_t event, const nlohmann::json& parsed) {
    return depth != 1 || event != nlohmann::json::parse_event_t::key || key.empty() || parsed == key;
  };
  nlohmann::json root = nlohmann::json::parse(files.text(name), keeps, /*allow_exceptions=*/false);
  if (!root.is_object()) return {};
  return key.empty() ? std::move(root) : std::move(root[key]);
}

Row mean_row(const WeightFiles& stored, const TensorInfo& tensor) {
  constexpr int64_t kRowsATask = 1024;
  const int64_t rows = tensor.shape[0];
  const int64_t cols = element_count(tensor.shape) / rows;
  std::vector<std::vector<double>> sums(ceil_div(rows, kRowsATask), std::vector<double>(cols));
  parallel_blocks(rows, kRowsATask, [&](int64_t begin, int64_t end) {
    Row row(cols);
    std::vector<double>& sum = sums[begin / kRowsATask];
    for (int64_t index = begin; index < end; ++index) {
      stored.read(tensor.name, index * cols, row);
      for (int64_t col = 0; col < cols; ++col) sum[col] += row[col];
    }
  });
  Row mean(cols);
  with_type(stored.type_of(tensor.name), [&]<class T>(T) {
    for (int64_t col = 0; col < cols; ++col) {
      double total = 0;
      for (const std::vector<double>& sum : sums) total += sum[col];
      mean[col] = widen(narrow<T>(static_cast<float>(total / static_cast<double>(rows))));
    }
  });
  return mean;
}

class NewRows final : public TensorSource {
 public:
  NewRows(std::shared_ptr<const WeightFiles> stored, const std::vector<TensorInfo>& tensors)
      : stored_(std::move(stored)) {
    std::unordered_map<std::string, Shape> shapes;
    for (const TensorInfo& tensor : tensors) shapes[tensor.name] = tensor.shape;
    for (const TensorInfo& tensor : stored_->tensors()) {
      if (shapes.at(tensor.name) != tensor.shape)
        grown_[tensor.name] = {element_count(tensor.shape), mean_row(*stored_, tensor)};
    }
  }

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    const auto found = grown_.find(name);
    if (found == grown_.end()) return stored_->read(name, first, out);
    const auto& [stored_elements, mean] = found->second;
    const int64_t old = std::clamp<int64_t>(stored_elements - first, 0, std::ssize(out));
    if (old > 0) stored_->read(name, first, out.first(old));
    for (int64_t i = old; i < std::ssize(out); ++i) out[i] = mean[(first + i) % std::ssize(mean)];
  }

 private:
  std::shared_ptr<const WeightFiles> stored_;
  std::unordered_map<std::string, std::pair<int64_t, Row>> grown_;
};

double distance(const Row& a, const Row& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(sum);
}

}  // namespace

std::vector<int32_t> added_token_ids(const ModelFiles& files) {
  std::set<int32_t> ids;
  const auto add = [&](const nlohmann::json& id) {
    if (id.is_number_unsigned() && id < kMaxWidth) ids.insert(id.get<int32_t>());
  };
  const nlohmann::json image_token = member_of(files, "tokenizer_config.json", "image_token");
  nlohmann::json image_id;
  for (const nlohmann::json& token : member_of(files, "tokenizer.json", "added_tokens")) {
    if (!token.contains("id")) continue;
    add(token["id"]);
    if (token.contains("content") && token["content"] == image_token) image_id = token["id"];
  }
  for (const nlohmann::json& id : member_of(files, "added_tokens.json", "")) add(id);
  const nlohmann::json by_id = member_of(files, "tokenizer_config.json", "added_tokens_decoder");
  for (auto token = by_id.begin(); by_id.is_object() && token != by_id.end(); ++token) {
    add(nlohmann::json::parse(token.key(), nullptr, /*allow_exceptions=*/false));
  }
  // Gemma's text models share a tokenizer whose last token stands for an image, and have no row for it.
  if (!ids.empty() && image_id == *ids.rbegin()) ids.erase(*ids.rbegin());
  return {ids.begin(), ids.end()};
}

int64_t vocabulary_for(std::span<const int32_t> added, int64_t stored) {
  while (std::ranges::binary_search(added, stored)) ++stored;
  return stored;
}

ModelFiles with_vocabulary(ModelFiles files, int64_t stored, int64_t vocabulary) {
  if (vocabulary == stored) return files;
  const Json source = text_config(files.config());
  nlohmann::json config = files.config().value();
  nlohmann::json& text = files.config()["text_config"].is_set() ? config["text_config"] : config;
  text["vocab_size"] = vocabulary;
  // Gemma 4's embedding for each layer has a size of its own.
  if (!read_model_config(files.config()).names.other_token_tables.empty())
    text["vocab_size_per_layer_input"] = vocabulary;
  // One that counts from the end would become a new token.
  if (source["pad_token_id"].is_set()) text["pad_token_id"] = read_padding_id(source["pad_token_id"], stored);
  files.set(kConfigFile, config.dump(2) + "\n");
  return files;
}

std::shared_ptr<const TensorSource> with_new_rows(std::shared_ptr<const WeightFiles> stored,
                                                  const std::vector<TensorInfo>& tensors) {
  return std::make_shared<NewRows>(std::move(stored), tensors);
}

// Tokens that never occur all get the same gradient, so their rows end up alike. In SmolLM2-135M the two chat tokens
// lie 2% and 3% of a usual row's distance from the mean away from such a row, and in its instruction-tuned model 18%
// and 20%.
std::vector<int32_t> untrained_tokens(const TensorSource& weights, const TensorInfo& table,
                                      std::span<const int32_t> tokens, std::span<const int32_t> added) {
  constexpr double kAlike = 0.1;
  constexpr int64_t kSamples = 1024;
  constexpr int64_t kLastRows = 64;  // Often padding that no token has.
  const int64_t rows = table.shape[0];
  const int64_t cols = table.shape[1];
  const auto row_of = [&](int64_t id) {
    Row row(cols);
    weights.read(table.name, id * cols, row);
    return row;
  };

  const int64_t samples = std::min(kSamples, rows);
  Row mean(cols);
  for (int64_t sample = 0; sample < samples; ++sample) {
    const Row row = row_of(sample * rows / samples);
    for (int64_t col = 0; col < cols; ++col) mean[col] += row[col] / static_cast<float>(samples);
  }
  std::vector<double> spreads(samples);
  for (int64_t sample = 0; sample < samples; ++sample)
    spreads[sample] = distance(row_of(sample * rows / samples), mean);
  std::ranges::nth_element(spreads, spreads.begin() + samples / 2);
  const double near = kAlike * spreads[samples / 2];

  std::set<int64_t> others(added.begin(), std::ranges::lower_bound(added, rows));
  for (int64_t id = std::max<int64_t>(0, rows - kLastRows); id < rows; ++id) others.insert(id);
  std::vector<uint8_t> alike(tokens.size());
  parallel_blocks(std::ssize(tokens), 1, [&](int64_t index, int64_t /*end*/) {
    if (tokens[index] >= rows) return;
    const Row row = row_of(tokens[index]);
    alike[index] = distance(row, mean) <= near || distance(row, Row(cols)) <= near ||
                   std::ranges::any_of(
                       others, [&](int64_t id) { return id != tokens[index] && distance(row, row_of(id)) <= near; });
  });
  std::vector<int32_t> untrained;
  for (size_t index = 0; index < tokens.size(); ++index) {
    if (alike[index] != 0) untrained.push_back(tokens[index]);
  }
  return untrained;
}

}  // namespace spillway
