#pragma once

#include "models/decoder_config.h"
#include "models/lora.h"
#include "runtime/graph.h"

namespace spillway {

// Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE, under Hugging Face's tensor names.
Graph decoder_graph(const DecoderConfig& config, GraphOptions options, const Lora& lora = {});

}  // namespace spillway
