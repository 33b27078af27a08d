#pragma once

// A checkpoint is written in three steps. One rank stages a folder, every rank writes its files there, and the first
// rank commits with the parts of all. Until then no reader sees anything.

#include <filesystem>
#include <span>
#include <string>

#include "chunks/checkpoint/rank_state.h"
#include "runtime/io/replace.h"

namespace spillway {

// Writes a durable safetensors file for each field, through at most 32 MiB of buffers. Returns the rank's part of the
// manifest.
std::string write_rank_files(const std::filesystem::path& folder, int rank, const RankState& state);

// Fails, and commits nothing, unless the parts cover every tensor exactly once. Other files in the folder, which their
// writer has made durable, get checksums too.
void commit_checkpoint(StagedFolder& folder, std::span<const std::string> parts, const RunRecord& record);

}  // namespace spillway
