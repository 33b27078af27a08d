#pragma once

#include "models/adapters/lora.h"
#include "models/families/decoder_config.h"
#include "runtime/graph/graph.h"

namespace spillway {

// Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE, under Hugging Face's tensor names.
Graph decoder_graph(const DecoderConfig& config, GraphOptions options, const Lora& lora = {});

}  // namespace spillway
