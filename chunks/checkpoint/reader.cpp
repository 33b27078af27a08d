#include "chunks/checkpoint/reader.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "chunks/checkpoint/checksum.h"
#include "runtime/host/parallel.h"
#include "runtime/io/json.h"
#include "runtime/io/safetensors.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// Threads take blocks out of order, which defeats the kernel's own read-ahead, and the disk would idle while they
// decode.
constexpr int64_t kReadAheadBytes = 64 * kMiB;

// A file that is missing or cannot be read is damage like any other.
template <class Body>
auto as_damage(const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    throw DamagedCheckpoint(error.what());
  }
}

class Zeros final : public TensorSource {
 public:
  void read(const std::string& /*name*/, int64_t /*first*/, std::span<float> out) const override {
    std::ranges::fill(out, 0.0F);
  }
};

// No training can follow from such a weight, and an older checkpoint may be from before it diverged.
class FiniteWeights final : public TensorSource {
 public:
  explicit FiniteWeights(const CheckpointReader& checkpoint) : checkpoint_(checkpoint) {}
  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    checkpoint_.read(Field::kWeight, name, first, out);
    uint32_t largest = 0;
    for (const float value : out) largest = std::max(largest, bits_of(value) & 0x7fffffffU);
    if (std::isfinite(float_from(largest))) return;
    throw DamagedCheckpoint(fmt::format("{}: tensor {} holds {}, and weights must be finite; use an earlier checkpoint",
                                        checkpoint_.folder().string(), name, float_from(largest)));
  }

 private:
  const CheckpointReader& checkpoint_;
};

}  // namespace

CheckpointReader::CheckpointReader(fs::path folder, std::span<const Field> fields) : folder_(std::move(folder)) {
  const fs::path path = folder_ / kManifestFile;
  manifest_ = Manifest::parse(as_damage([&] { return read_text(path, kMaxJsonBytes); }), path.string());
  manifest_.check_whole(path.string());
  as_damage([&] { open_files(fields); });
  for (const TensorInfo& tensor : manifest_.tensors) tensors_[tensor.name].shape = tensor.shape;
  for (size_t index = 0; index < manifest_.pieces.size(); ++index) {
    const HeldPiece& held = manifest_.pieces[index].held;
    if (std::ranges::count(fields, held.field) == 0) continue;
    tensors_[held.tensor].pieces[static_cast<int>(held.field)].push_back(index);
  }
}

void CheckpointReader::open_files(std::span<const Field> fields) {
  std::map<std::string, bool> needed;
  for (const SavedPiece& saved : manifest_.pieces)
    needed[saved.file] |= std::ranges::count(fields, saved.held.field) > 0;
  for (const SavedFile& saved : manifest_.files) {
    if (needed.contains(saved.name) && !needed[saved.name]) continue;
    File file = File::open(folder_ / saved.name);
    const std::string path = file.path().string();
    if (file.size() != saved.bytes) fail("{} has {} bytes, not {}", path, file.size(), saved.bytes);
    if (checksum_of(file, saved.head_bytes) != saved.checksum) fail("{} does not match its checksum", path);
    files_.emplace(saved.name, std::move(file));
  }
}

bool CheckpointReader::has(Field field, const std::string& tensor) const {
  const auto found = tensors_.find(tensor);
  return field != Field::kGradient && found != tensors_.end() && !found->second.pieces[static_cast<int>(field)].empty();
}

void CheckpointReader::read_block(size_t piece, int64_t block, BlockCache::Bytes& bytes) const {
  const SavedPiece& saved = manifest_.pieces[piece];
  const File& file = files_.at(saved.file);
  const int64_t position = saved.position + block * kChecksumBlockBytes;
  bytes.resize(std::min(kChecksumBlockBytes, saved.held.bytes() - block * kChecksumBlockBytes));
  file.read_ahead(position + kReadAheadBytes, std::ssize(bytes));
  as_damage([&] { file.read(position, bytes); });
  bytes_read_ += std::ssize(bytes);
  if (checksum_of(bytes) == saved.checksums[block]) return;
  throw DamagedCheckpoint(fmt::format("{}: tensor {} does not match its checksum in the {} bytes from {} on",
                                      file.path().string(), saved.held.tensor, bytes.size(), position));
}

void CheckpointReader::read(Field field, const std::string& tensor, int64_t first, std::span<float> out) const {
  if (!has(field, tensor)) refuse("{} has no {} of {}", folder_.string(), name_of(field), tensor);
  const Tensor& entry = tensors_.at(tensor);
  if (first < 0 || std::ssize(out) > element_count(entry.shape) - first) {
    refuse("{} of shape {} has no {} elements from {} on", tensor, format_shape(entry.shape), out.size(), first);
  }
  for (const size_t index : entry.pieces[static_cast<int>(field)]) {
    const HeldPiece& held = manifest_.pieces[index].held;
    const int64_t block_elements = kChecksumBlockBytes / size_of(held.type);
    for_each_run(entry.shape, held.piece, first, first + std::ssize(out), [&](const PieceRun& run) {
      for (int64_t done = 0; done < run.count;) {
        const int64_t block = (run.in_piece + done) / block_elements;
        const int64_t within = (run.in_piece + done) % block_elements;
        const int64_t count = std::min(run.count - done, block_elements - within);
        const auto bytes = cache_.get({index, block}, [&](BlockCache::Bytes& to) { read_block(index, block, to); });
        convert(bytes->data() + within * size_of(held.type), held.type, &out[run.in_tensor + done - first],
                DType::kFp32, count);
        done += count;
      }
    });
  }
}

void CheckpointReader::verify() const {
  for (size_t index = 0; index < manifest_.pieces.size(); ++index) {
    const SavedPiece& saved = manifest_.pieces[index];
    if (!has(saved.held.field, saved.held.tensor)) continue;
    parallel_blocks(std::ssize(saved.checksums), 1, [&](int64_t block, int64_t /*end*/) {
      BlockCache::Bytes bytes;
      read_block(index, block, bytes);
    });
  }
}

void CheckpointReader::require_tensors(std::span<const TensorInfo> tensors) const {
  constexpr std::string_view kRemedy =
      "give the --model and --lora-* flags that it was saved with, or export it and train the export";
  std::set<std::string> names;
  for (const TensorInfo& tensor : tensors) {
    const auto found = tensors_.find(tensor.name);
    if (found == tensors_.end()) refuse("{} has no tensor {}; {}", folder_.string(), tensor.name, kRemedy);
    if (found->second.shape != tensor.shape) {
      refuse("{} has {} with shape {}, but the model's is {}; {}", folder_.string(), tensor.name,
             format_shape(found->second.shape), format_shape(tensor.shape), kRemedy);
    }
    names.insert(tensor.name);
  }
  for (const TensorInfo& tensor : manifest_.tensors) {
    if (names.contains(tensor.name)) continue;
    refuse("{} has a tensor {}, which the model lacks; {}", folder_.string(), tensor.name, kRemedy);
  }
}

void load_checkpoint(const CheckpointReader& checkpoint, ChunkManager& chunks,
                     const std::function<bool(const std::string&)>& wanted) {
  chunks.load(Field::kWeight, FiniteWeights(checkpoint), wanted);
  for (const Field field : {Field::kFirstMoment, Field::kSecondMoment}) {
    chunks.load(field, Zeros(), [&](const std::string& name) { return !checkpoint.has(field, name); });
    chunks.load(field, CheckpointSource(checkpoint, field),
                [&](const std::string& name) { return checkpoint.has(field, name); });
  }
}

}  // namespace spillway
