#include "runtime/io/safetensors_reader.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "runtime/base/error.h"
#include "runtime/io/json.h"

namespace spillway {
namespace {

constexpr int64_t kMaxNumber = int64_t{1} << 62;
constexpr std::string_view kFetchAgain = "download or copy it again";

std::string read_header(const File& file) {
  const std::string name = file.path().string();
  const int64_t size = file.size();
  if (size < kHeaderLengthBytes) refuse("{} is cut short: it has {} bytes; {}", name, size, kFetchAgain);
  std::array<char, kHeaderLengthBytes> start;
  file.read(0, std::as_writable_bytes(std::span(start)));
  if (std::string_view(start.data(), start.size()) == "version ") {
    refuse("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", name);
  }
  const auto length = __builtin_bit_cast(uint64_t, start);
  if (length > kMaxHeaderBytes) {
    refuse("{} is not a safetensors file: its header would have {} bytes, above the limit of {}; {}", name, length,
           kMaxHeaderBytes, kFetchAgain);
  }
  if (static_cast<int64_t>(length) > size - kHeaderLengthBytes) {
    refuse("{} is cut short: it has {} bytes, and its header alone needs {}; {}", name, size, length, kFetchAgain);
  }
  std::string header(length, '\0');
  file.read(kHeaderLengthBytes, std::as_writable_bytes(std::span(header)));
  return header;
}

StoredTensor parse_tensor(const std::string& name, const Json& entry, int64_t data_start) {
  StoredTensor tensor{.name = name, .type = entry["dtype"].text()};
  if (stored_bits(tensor.type) == 0) entry["dtype"].reject("safetensors has no such type");

  const Json shape = entry["shape"];
  for (const Json& extent : shape.items(kMaxStoredDimensions)) tensor.shape.push_back(extent.integer(0, kMaxNumber));
  const std::optional<int64_t> bytes = stored_bytes(tensor.type, tensor.shape);
  if (!bytes) shape.reject(fmt::format("no tensor of {} can have that shape", tensor.type));
  tensor.bytes = *bytes;

  const Json offsets = entry["data_offsets"];
  const std::vector<Json> ends = offsets.items(2);
  if (ends.size() != 2) offsets.reject("it must be a start and an end");
  const int64_t begin = ends[0].integer(0, kMaxNumber);
  if (ends[1].integer(0, kMaxNumber) - begin != tensor.bytes) {
    offsets.reject(fmt::format("{} of shape {} takes {} bytes", tensor.type, format_shape(tensor.shape), tensor.bytes));
  }
  tensor.offset = data_start + begin;
  return tensor;
}

// The format allows no gap, overlap or tail, which is also what shows a repeated name or a file cut short.
void check_layout(const File& file, const std::vector<StoredTensor>& tensors, int64_t data_start) {
  const std::string name = file.path().string();
  int64_t end = data_start;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset != end) {
      refuse("{} is damaged: tensor {} starts at byte {}, but what comes before it ends at {}; {}", name, tensor.name,
             tensor.offset, end, kFetchAgain);
    }
    end += tensor.bytes;
  }
  if (const int64_t size = file.size(); size != end) {
    refuse("{} is {}: it has {} bytes, and its header describes {}; {}", name, size < end ? "cut short" : "too long",
           size, end, kFetchAgain);
  }
}

}  // namespace

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path)
    : file_(File::open(path)), modified_(file_.modified_nanoseconds()) {
  const std::string text = read_header(file_);
  const int64_t data_start = kHeaderLengthBytes + std::ssize(text);
  const Json header = Json::parse(text, fmt::format("the header of {}", path.string()));
  if (!header.is_set()) header.reject("it must be an object");

  const Json metadata = header["__metadata__"];
  for (const std::string& key : metadata.keys()) metadata_[key] = metadata[key].text();

  std::vector<std::string> names = header.keys();
  std::erase(names, "__metadata__");
  if (std::ssize(names) > kMaxStoredTensors) {
    refuse("{} has {} tensors, above the limit of {}; split it into shards", path.string(), names.size(),
           kMaxStoredTensors);
  }
  for (const std::string& name : names) tensors_.push_back(parse_tensor(name, header[name], data_start));
  std::ranges::stable_sort(tensors_, {}, [](const StoredTensor& t) { return std::tuple(t.offset, t.bytes); });
  check_layout(file_, tensors_, data_start);
  for (size_t i = 0; i < tensors_.size(); ++i) positions_[tensors_[i].name] = i;
}

const StoredTensor* SafetensorsReader::find(const std::string& name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? nullptr : &tensors_[found->second];
}

const StoredTensor& SafetensorsReader::at(const std::string& name) const {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) fail("{} has no tensor {}", path().string(), name);
  return *tensor;
}

void SafetensorsReader::read(const std::string& name, int64_t first, std::span<float> out) const {
  read(at(name), first, out);
}

void SafetensorsReader::read(const StoredTensor& tensor, int64_t first, std::span<float> out) const {
  const std::optional<DType> type = dtype_of_stored(tensor.type);
  if (!type) fail("{}: tensor {} is {}, not F32, BF16 or F16", path().string(), tensor.name, tensor.type);
  const int64_t width = size_of(*type);
  if (first < 0 || std::ssize(out) > tensor.bytes / width - first) {
    fail("{}: tensor {} of shape {} has no {} elements from {} on", path().string(), tensor.name,
         format_shape(tensor.shape), out.size(), first);
  }
  if (*type == DType::kFp32) return read_bytes(tensor, first * width, std::as_writable_bytes(out));

  std::array<uint16_t, 32 * kKiB> narrow;  // Small enough to stay in the cache between the copy and the widening.
  for (int64_t done = 0; done < std::ssize(out); done += std::ssize(narrow)) {
    const std::span piece = std::span(narrow).first(std::min(std::ssize(narrow), std::ssize(out) - done));
    read_bytes(tensor, (first + done) * width, std::as_writable_bytes(piece));
    convert(piece.data(), *type, out.data() + done, DType::kFp32, std::ssize(piece));
  }
}

std::vector<float> SafetensorsReader::read_all(const std::string& name) const {
  std::vector<float> values(element_count(at(name).shape));
  read(name, 0, values);
  return values;
}

void SafetensorsReader::read_bytes(const StoredTensor& tensor, int64_t offset, std::span<std::byte> out) const {
  if (offset < 0 || std::ssize(out) > tensor.bytes - offset) {
    fail("{}: tensor {} of {} bytes has no {} bytes from {} on", path().string(), tensor.name, tensor.bytes, out.size(),
         offset);
  }
  file_.read(tensor.offset + offset, out);
  if (file_.modified_nanoseconds() != modified_) {
    fail("{} was changed while it was in use; run the command again once it is as it should be", path().string());
  }
}

}  // namespace spillway
