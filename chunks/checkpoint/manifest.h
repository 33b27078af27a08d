#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "chunks/checkpoint/piece.h"
#include "chunks/tiers/chunk_manager.h"

namespace spillway {

// Version 2 is version 1 without a LoRA run's base. All others are still written as 1, so earlier releases read them.
constexpr int kCheckpointVersion = 2;
constexpr const char* kManifestFile = "manifest.json";
constexpr std::array<Field, 3> kSavedFields = {Field::kWeight, Field::kFirstMoment, Field::kSecondMoment};

// "weight", "exp_avg" or "exp_avg_sq", as PyTorch names them.
std::string_view name_of(Field field);

// The checkpoint is not as it was written. An older one may still serve.
class DamagedCheckpoint : public Refusal {
 public:
  using Refusal::Refusal;
};

// What a checkpoint holds besides tensors. The training loop gives the keys their meaning.
struct RunRecord {
  int64_t step = 0;
  DType export_type = DType::kFp32;
  std::map<std::string, double> progress;
  std::map<std::string, std::string> settings;
  bool without_base = false;  // The tensors are an adapter's, and the settings name the model that they go with.
};

struct SavedFile {
  std::string name;  // Relative to the checkpoint.
  int64_t bytes = 0;
  int64_t head_bytes = 0;  // What `checksum` covers: all that comes before the first piece.
  uint64_t checksum = 0;
};

// One field of a piece of a tensor, and the type that it is stored in.
struct HeldPiece {
  std::string tensor;
  Field field = Field::kWeight;
  DType type = DType::kFp32;
  Piece piece;

  int64_t bytes() const { return piece.count * size_of(type); }
};

struct SavedPiece {
  HeldPiece held;
  std::string file;
  int64_t position = 0;  // Of its first byte in the file.
  std::vector<uint64_t> checksums;
};

struct Manifest {
  RunRecord record;
  std::vector<TensorInfo> tensors;
  std::vector<SavedFile> files;
  std::vector<SavedPiece> pieces;

  // JSON whose first line holds the checksum of the others.
  std::string text() const;

  // Throws DamagedCheckpoint, or a plain Refusal for a later version. `origin` names the text in messages.
  static Manifest parse(std::string_view text, const std::string& origin);

  // Throws DamagedCheckpoint unless every piece lies in its tensor and its file, every tensor has a weight, and each
  // field that a tensor has is covered exactly once. One rank's part alone does not pass.
  void check_whole(const std::string& origin) const;
};

// Puts the line with the checksum before `body`, which is the rest of a JSON object.
std::string seal_manifest(std::string_view body);

}  // namespace spillway
