#pragma once

// GPT-2 and BERT, under Hugging Face's tensor names. Both have learned positions, layer norms, biases, GELU and
// dropout.

#include "models/fine_tuning.h"
#include "runtime/graph/graph.h"
#include "runtime/kernels/attention_shape.h"
#include "runtime/kernels/gelu.h"

namespace spillway {

struct ClassicConfig {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int layers = 0;
  int heads = 0;
  int64_t positions = 0;
  Gelu gelu = Gelu::kErf;
  float norm_epsilon = 1e-5F;
  float init_deviation = 0.02F;
  bool tied_embeddings = true;
  float embedding_dropout = 0;
  float residual_dropout = 0;
  float attention_dropout = 0;
  int token_types = 2;      // BERT only. Every token has the first.
  int32_t padding_id = -1;  // BERT only. Looking this id up sends it no gradient.
  FineTuning tuning;

  AttentionShape attention(bool causal) const { return {heads, heads, static_cast<int>(hidden / heads), 0, causal}; }
};

Graph gpt2_graph(const ClassicConfig& config, GraphOptions options);

// With the masked-LM head.
Graph bert_graph(const ClassicConfig& config, GraphOptions options);

}  // namespace spillway
