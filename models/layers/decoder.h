#pragma once

// What lies around the layers of every decoder. The layers themselves are its family's.

#include "models/layers/attention.h"
#include "models/layers/experts.h"
#include "models/layers/trained_rows.h"
#include "models/model_config.h"

namespace spillway {

class DecoderGraph;

struct Decoder {
  std::string_view architecture;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int layers = 0;
  AttentionShape heads;
  int64_t max_positions = 0;
  float norm_epsilon = 1e-6F;
  float init_deviation = 0.02F;
  int32_t padding_id = -1;   // As in torch.nn.Embedding, looking this id up sends it no gradient.
  std::vector<int> windows;  // For each layer, the keys that a query sees, itself included. 0 or none is all.
  Rotary rotary;
  float attention_dropout = 0;
  Experts experts;
  std::optional<BalanceLoss> balance_loss;
  TensorNames names{"model.", "model.embed_tokens", "lm_head"};

  // Adds everything from the embedding to the loss.
  std::function<void(const Decoder&, DecoderGraph&)> define;
  std::function<void(nlohmann::json&)> respell;

  AttentionShape attention(int layer) const;
  Graph graph(GraphOptions options, const FineTuning& tuning) const;
  ModelConfig model() const;
};

// Gemma's scale for an embedding: the root of its width, rounded to the weights' type.
float embedding_scale(const Graph& graph, int64_t width);

// A decoder's graph while it is built: its blocks, and the embedding and the head with their tying and adapters.
class DecoderGraph {
 public:
  DecoderGraph(const Decoder& decoder, Graph& graph, const FineTuning& tuning);

  ValueId embed(float scale = 1);
  Layers body() const { return body_; }
  Layers begin_layer(int index) const;
  Layers begin_head() const;                     // For the last norm.
  void predict(ValueId x, float cap = 0) const;  // With a cap, a logit x counts as cap * tanh(x / cap).

 private:
  struct Table {
    ValueId weight = kNoValue;
    ops::TokenRows rows;  // That LoRA trains.
  };

  Table declare_table(const std::string& module, int64_t zero_row) const;

  const Decoder& decoder_;
  Layers body_;
  Table embedding_;
};

}  // namespace spillway
