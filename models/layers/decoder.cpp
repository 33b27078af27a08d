#include "models/layers/decoder.h"

#include <fmt/core.h>

#include <cmath>

#include "runtime/ops/scale.h"

namespace spillway {

AttentionShape Decoder::attention(int layer) const {
  AttentionShape shape = heads;
  shape.window = windows.empty() ? 0 : windows[layer];
  return shape;
}

Graph Decoder::graph(GraphOptions options, const FineTuning& tuning) const {
  Graph graph(std::move(options));
  DecoderGraph builder(*this, graph, tuning);
  define(*this, builder);
  return graph;
}

ModelConfig Decoder::model() const {
  return {.architecture = architecture,
          .vocabulary = vocabulary,
          .max_positions = max_positions,
          .takes_adapters = true,
          .balance_loss = balance_loss,
          .names = names,
          .graph = std::bind_front(&Decoder::graph, *this),
          .respell = respell};
}

float embedding_scale(const Graph& graph, int64_t width) {
  const auto root = static_cast<float>(std::sqrt(width));
  return with_type(graph.type(), [&]<class T>(T) { return widen(narrow<T>(root)); });
}

DecoderGraph::DecoderGraph(const Decoder& decoder, Graph& graph, const FineTuning& tuning)
    : decoder_(decoder), body_{graph, decoder.names.body, decoder.init_deviation, &tuning, decoder.attention_dropout} {}

DecoderGraph::Table DecoderGraph::declare_table(const std::string& module, int64_t zero_row) const {
  Graph& graph = body_.graph;
  return {graph.parameter({module + ".weight", {decoder_.vocabulary, decoder_.hidden}},
                          {0, decoder_.init_deviation, zero_row}, Sharding::kRows),
          trained_rows(graph, body_.tuning->lora, module, decoder_.hidden)};
}

ValueId DecoderGraph::embed(float scale) {
  Graph& graph = body_.graph;
  graph.begin_block("embedding");
  embedding_ = declare_table(decoder_.names.embedding, decoder_.padding_id);
  ValueId x = ops::embedding(graph, embedding_.weight, decoder_.padding_id);
  x = ops::add_token_rows(graph, x, embedding_.rows, decoder_.padding_id);
  return ops::scale(graph, graph.redistribute(x, Sharding::kReplicated), scale);
}

Layers DecoderGraph::begin_layer(int index) const {
  body_.graph.begin_block(fmt::format("layer {}", index));
  return body_.within(fmt::format("layers.{}", index));
}

Layers DecoderGraph::begin_head() const {
  body_.graph.begin_block("head");
  return body_;
}

void DecoderGraph::predict(ValueId x, float cap) const {
  x = body_.graph.redistribute(x, Sharding::kShared);
  const Table head = decoder_.names.tied ? embedding_ : declare_table(decoder_.names.head, -1);
  ops::head_loss(body_.graph, x, head.weight, kNoValue, head.rows, cap);
}

}  // namespace spillway
