#include "chunks/checkpoint/writer.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <set>

#include "chunks/checkpoint/checksum.h"
#include "runtime/io/json.h"
#include "runtime/io/safetensors_reader.h"
#include "runtime/io/safetensors_writer.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// Threads of their own, since they wait for the disk and oneTBB's are needed for updates.
constexpr int kWriters = 4;
constexpr int64_t kElementsAWrite = kMiB;
static_assert(kElementsAWrite * size_of(DType::kBf16) % kChecksumBlockBytes == 0);

// The file with one field of a rank's pieces.
class FieldFile {
 public:
  FieldFile(const RankState& state, Field field, std::string name) : state_(state), name_(std::move(name)) {
    std::map<std::string, Shape> shapes;
    for (const TensorInfo& tensor : state.tensors) shapes[tensor.name] = tensor.shape;
    for (size_t index = 0; index < state.pieces.size(); ++index) {
      const HeldPiece& held = state.pieces[index];
      if (held.field != field) continue;
      // A whole tensor keeps its name and shape, so that any reader of safetensors can use it.
      const bool whole = held.piece == Piece::whole(shapes[held.tensor]);
      entries_.push_back({whole ? held.tensor : fmt::format("{}#{}", held.tensor, entries_.size()),
                          stored_name_of(held.type), whole ? held.piece.extent : Shape{held.piece.count}});
      for (int64_t first = 0; first < held.piece.count; first += kElementsAWrite) {
        writes_.push_back({index, saved_.size(), first});
      }
      saved_.push_back({held, name_, 0, std::vector<uint64_t>(ceil_div(held.bytes(), kChecksumBlockBytes))});
    }
  }

  void write(const fs::path& folder, Manifest& part) {
    if (entries_.empty()) return;
    SafetensorsWriter writer(folder / name_, entries_, {{"format", "pt"}});
    std::vector<std::future<void>> workers;
    while (workers.size() < std::min<size_t>(kWriters, writes_.size())) {
      workers.push_back(std::async(std::launch::async, [&] { work(writer); }));
    }
    for (std::future<void>& worker : workers) worker.get();
    writer.finish();

    const SafetensorsReader written(folder / name_);
    for (size_t i = 0; i < saved_.size(); ++i) saved_[i].position = written.find(entries_[i].name)->offset;
    part.pieces.insert(part.pieces.end(), saved_.begin(), saved_.end());
    const File file = File::open(folder / name_);
    const int64_t header = written.tensors().front().offset;
    part.files.push_back({name_, file.size(), header, checksum_of(file, header)});
  }

 private:
  struct Write {
    size_t piece = 0;  // In the rank's state,
    size_t entry = 0;  // and in this file.
    int64_t first = 0;
  };

  void work(SafetensorsWriter& writer) try {
    std::vector<float> values;
    std::vector<uint16_t> narrowed;
    for (size_t index = next_++; index < writes_.size(); index = next_++) {
      const auto [piece, entry, first] = writes_[index];
      const DType type = saved_[entry].held.type;
      const int64_t count = std::min(kElementsAWrite, saved_[entry].held.piece.count - first);
      if (std::ssize(values) < count) values.resize(count);
      state_.read(piece, first, std::span(values).first(count));
      std::span<const std::byte> bytes = std::as_bytes(std::span(values).first(count));
      if (type != DType::kFp32) {
        narrowed.resize(values.size());
        convert(values.data(), DType::kFp32, narrowed.data(), type, count);
        bytes = std::as_bytes(std::span(narrowed).first(count));
      }
      const int64_t offset = first * size_of(type);
      for (int64_t at = 0; at < std::ssize(bytes); at += kChecksumBlockBytes) {
        saved_[entry].checksums[(offset + at) / kChecksumBlockBytes] =
            checksum_of(bytes.subspan(at, std::min(kChecksumBlockBytes, std::ssize(bytes) - at)));
      }
      writer.write_bytes(entries_[entry].name, offset, bytes);
    }
  } catch (...) {
    next_ = writes_.size();  // The other writers stop too.
    throw;
  }

  const RankState& state_;
  std::string name_;
  std::vector<StoredTensor> entries_;
  std::vector<SavedPiece> saved_;
  std::vector<Write> writes_;
  std::atomic<size_t> next_ = 0;
};

void add_other_files(const fs::path& folder, Manifest& manifest) {
  std::set<std::string> listed;
  for (const SavedFile& file : manifest.files) listed.insert(file.name);
  std::set<std::string> others;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().lexically_relative(folder).string();
    if (entry.is_regular_file() && !listed.contains(name)) others.insert(name);
  }
  for (const std::string& name : others) {
    const File file = File::open(folder / name);
    manifest.files.push_back({name, file.size(), file.size(), checksum_of(file, file.size())});
  }
}

}  // namespace

std::string write_rank_files(const fs::path& folder, int rank, const RankState& state) {
  Manifest part{.tensors = state.tensors};
  for (const Field field : kSavedFields) {
    FieldFile(state, field, fmt::format("{}-{:05}.safetensors", name_of(field), rank)).write(folder, part);
  }
  return part.text();
}

void commit_checkpoint(StagedFolder& folder, std::span<const std::string> parts, const RunRecord& record) {
  Manifest manifest{.record = record};
  std::map<std::string, Shape> shapes;
  for (const std::string& text : parts) {
    const Manifest part = Manifest::parse(text, "a rank's part of the manifest");
    for (const TensorInfo& tensor : part.tensors) {
      const auto [known, is_new] = shapes.emplace(tensor.name, tensor.shape);
      if (is_new) manifest.tensors.push_back(tensor);
      if (known->second != tensor.shape) fail("the ranks disagree on the shape of {}", tensor.name);
    }
    manifest.files.insert(manifest.files.end(), part.files.begin(), part.files.end());
    manifest.pieces.insert(manifest.pieces.end(), part.pieces.begin(), part.pieces.end());
  }
  add_other_files(folder.path(), manifest);

  // Read back, so that a manifest beyond the reader's limits is found now and not when it is needed.
  const std::string text = manifest.text();
  const std::string origin = fmt::format("the manifest of step {}", record.step);
  if (std::ssize(text) > kMaxJsonBytes) fail("{} has more than {}", origin, format_bytes(kMaxJsonBytes));
  Manifest::parse(text, origin).check_whole(origin);
  write_text(folder.path() / kManifestFile, text);
  folder.commit();
}

}  // namespace spillway
