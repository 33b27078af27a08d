#include "runtime/io/safetensors_writer.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

// Sets each tensor's size and its offset from the end of the header, and returns the header.
std::string lay_out(const std::string& file, std::vector<StoredTensor>& tensors, const StoredMetadata& metadata) {
  std::ranges::stable_sort(tensors, std::greater(), [](const StoredTensor& t) { return stored_bits(t.type); });
  nlohmann::json header = {{"__metadata__", metadata}};
  int64_t end = 0;
  for (StoredTensor& tensor : tensors) {
    const std::optional<int64_t> bytes = stored_bytes(tensor.type, tensor.shape);
    if (!bytes || std::ssize(tensor.shape) > kMaxStoredDimensions || __builtin_add_overflow(end, *bytes, &end)) {
      fail("{}: cannot store tensor {} as {} of shape {}", file, tensor.name, tensor.type, format_shape(tensor.shape));
    }
    if (header.contains(tensor.name)) fail("{}: the name {} is taken", file, tensor.name);
    tensor.bytes = *bytes;
    tensor.offset = end - *bytes;
    header[tensor.name] = {{"dtype", tensor.type}, {"shape", tensor.shape}, {"data_offsets", {tensor.offset, end}}};
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  if (std::ssize(tensors) > kMaxStoredTensors || std::ssize(text) > kMaxHeaderBytes) {
    fail("{}: {} tensors with a header of {} bytes are too many for one file", file, tensors.size(), text.size());
  }
  return text;
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::vector<StoredTensor> tensors,
                                     const StoredMetadata& metadata)
    : file_(File::create(path)) {
  const std::string header = lay_out(path.string(), tensors, metadata);
  const int64_t length = std::ssize(header);
  file_.write(0, std::as_bytes(std::span(&length, 1)));
  file_.write(kHeaderLengthBytes, std::as_bytes(std::span(header)));
  for (StoredTensor& tensor : tensors) {
    tensor.offset += kHeaderLengthBytes + length;
    slots_[tensor.name].tensor = tensor;
  }
  if (!tensors.empty()) file_.resize(tensors.back().offset + tensors.back().bytes);
}

SafetensorsWriter::Slot& SafetensorsWriter::slot_of(const std::string& name) {
  const auto found = slots_.find(name);
  if (found == slots_.end()) fail("{} has no tensor {}", file_.path().string(), name);
  return found->second;
}

void SafetensorsWriter::check_range(const Slot& slot, int64_t first, int64_t count, int64_t width) const {
  if (first >= 0 && count <= slot.tensor.bytes / width - first) return;
  fail("{}: tensor {} of shape {} has no room for {} {} from {} on", file_.path().string(), slot.tensor.name,
       format_shape(slot.tensor.shape), count, width == 1 ? "bytes" : "elements", first);
}

void SafetensorsWriter::write(const std::string& name, int64_t first, std::span<const float> values) {
  Slot& slot = slot_of(name);
  const std::optional<DType> type = dtype_of_stored(slot.tensor.type);
  if (!type) fail("{}: tensor {} is {}, not F32, BF16 or F16", file_.path().string(), name, slot.tensor.type);
  const int64_t width = size_of(*type);
  const int64_t count = std::ssize(values);
  check_range(slot, first, count, width);
  if (*type == DType::kFp32) return write_bytes(name, first * width, std::as_bytes(values));

  const int64_t start = slot.tensor.offset + first * width;
  std::array<uint16_t, 128 * kKiB> narrow;  // Small enough to stay in the cache between the rounding and the copy.
  for (int64_t done = 0; done < count; done += std::ssize(narrow)) {
    const std::span piece = std::span(narrow).first(std::min(std::ssize(narrow), count - done));
    convert(values.data() + done, DType::kFp32, piece.data(), *type, std::ssize(piece));
    file_.write(start + done * width, std::as_bytes(piece));
  }
  file_.start_sync(start, count * width);
  slot.written += count * width;
}

void SafetensorsWriter::write_bytes(const std::string& name, int64_t offset, std::span<const std::byte> bytes) {
  Slot& slot = slot_of(name);
  check_range(slot, offset, std::ssize(bytes), 1);
  file_.write(slot.tensor.offset + offset, bytes);
  file_.start_sync(slot.tensor.offset + offset, std::ssize(bytes));
  slot.written += std::ssize(bytes);
}

void SafetensorsWriter::copy(const SafetensorsReader& from, const StoredTensor& tensor) {
  std::vector<std::byte> piece;
  for (int64_t offset = 0; offset < tensor.bytes; offset += std::ssize(piece)) {
    piece.resize(std::min(kMiB, tensor.bytes - offset));
    from.read_bytes(tensor, offset, piece);
    write_bytes(tensor.name, offset, piece);
  }
}

void SafetensorsWriter::finish() {
  for (const auto& [name, slot] : slots_) {
    if (slot.written == slot.tensor.bytes) continue;
    fail("{}: tensor {} got {} of its {} bytes", file_.path().string(), name, slot.written.load(), slot.tensor.bytes);
  }
  file_.sync();
}

}  // namespace spillway
