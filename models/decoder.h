#pragma once

#include "models/decoder_config.h"
#include "runtime/graph.h"

namespace spillway {

// Llama, Mistral, Qwen2 and Qwen3, under Hugging Face's tensor names.
Graph decoder_graph(const DecoderConfig& config, GraphOptions options);

}  // namespace spillway
