#include <charconv>
#include <nlohmann/json.hpp>

#include "chunks/checkpoint/checksum.h"
#include "chunks/checkpoint/manifest.h"
#include "runtime/io/json.h"
#include "runtime/io/safetensors.h"

namespace spillway {
namespace {

constexpr int64_t kMaxNumber = int64_t{1} << 56;
constexpr size_t kChecksumDigits = 16;

std::string quote(const std::string& text) { return nlohmann::json(text).dump(); }

std::string hex(std::span<const uint64_t> checksums) {
  std::string digits;
  for (const uint64_t checksum : checksums) digits += fmt::format("{:016x}", checksum);
  return digits;
}

// An entry a line, so that the manifest can be read and searched.
template <class Entry, class Format>
std::string lines(const std::vector<Entry>& entries, const Format& format) {
  std::string text = "[";
  for (const Entry& entry : entries) text += (text.size() == 1 ? "\n  " : ",\n  ") + format(entry);
  return text + "]";
}

std::string tensor_line(const TensorInfo& tensor) {
  return fmt::format(R"({{"name": {}, "shape": {}}})", quote(tensor.name), format_shape(tensor.shape));
}

std::string file_line(const SavedFile& file) {
  return fmt::format(R"({{"name": {}, "bytes": {}, "head_bytes": {}, "checksum": "{:016x}"}})", quote(file.name),
                     file.bytes, file.head_bytes, file.checksum);
}

std::string piece_line(const SavedPiece& saved) {
  const auto& [tensor, field, type, piece] = saved.held;
  return fmt::format(R"({{"tensor": {}, "field": "{}", "type": "{}", "offset": {}, "extent": {}, "first": {}, )"
                     R"("count": {}, "file": {}, "position": {}, "checksums": "{}"}})",
                     quote(tensor), name_of(field), stored_name_of(type), format_shape(piece.offset),
                     format_shape(piece.extent), piece.first, piece.count, quote(saved.file), saved.position,
                     hex(saved.checksums));
}

int64_t read_count(const Json& value) { return value.integer(0, kMaxNumber); }

Shape read_shape(const Json& value) {
  Shape shape;
  for (const Json& extent : value.items(kMaxStoredDimensions)) shape.push_back(read_count(extent));
  return shape;
}

DType read_type(const Json& value) {
  const std::optional<DType> type = dtype_of_stored(value.text());
  if (!type) value.reject("it must be F32, BF16 or F16");
  return *type;
}

Field read_field(const Json& value) {
  for (const Field field : kSavedFields) {
    if (name_of(field) == value.text()) return field;
  }
  value.reject("there is no such field");
}

std::vector<uint64_t> read_checksums(const Json& value) {
  const std::string digits = value.text();
  if (digits.empty() || digits.size() % kChecksumDigits != 0) value.reject("a checksum has 16 digits");
  std::vector<uint64_t> checksums(digits.size() / kChecksumDigits);
  const char* at = digits.data();
  for (uint64_t& checksum : checksums) {
    const char* end = at + kChecksumDigits;
    if (std::from_chars(at, end, checksum, 16).ptr != end) value.reject("a checksum is hexadecimal");
    at = end;
  }
  return checksums;
}

Manifest read_manifest(const Json& root) {
  Manifest manifest{.record = {read_count(root["step"]), read_type(root["export_type"])}};
  manifest.record.without_base = root["version"].number() == 2;
  const Json progress = root["progress"];
  const Json settings = root["settings"];
  for (const std::string& key : progress.keys()) manifest.record.progress[key] = progress[key].number();
  for (const std::string& key : settings.keys()) manifest.record.settings[key] = settings[key].text();
  for (const Json& tensor : root["tensors"].items(kMaxStoredTensors)) {
    manifest.tensors.push_back({tensor["name"].text(), read_shape(tensor["shape"])});
  }
  for (const Json& file : root["files"].items(kMaxStoredTensors)) {
    manifest.files.push_back({file["name"].text(), read_count(file["bytes"]), read_count(file["head_bytes"]),
                              read_checksums(file["checksum"]).front()});
  }
  for (const Json& saved : root["pieces"].items(kMaxStoredTensors)) {
    const Piece piece{read_shape(saved["offset"]), read_shape(saved["extent"]), read_count(saved["first"]),
                      read_count(saved["count"])};
    manifest.pieces.push_back({{saved["tensor"].text(), read_field(saved["field"]), read_type(saved["type"]), piece},
                               saved["file"].text(),
                               read_count(saved["position"]),
                               read_checksums(saved["checksums"])});
  }
  return manifest;
}

}  // namespace

std::string seal_manifest(std::string_view body) {
  return fmt::format("{{\"checksum\": \"{:016x}\",\n{}", checksum_of(std::as_bytes(std::span(body))), body);
}

std::string Manifest::text() const {
  return seal_manifest(
      fmt::format("\"version\": {},\n\"step\": {},\n\"export_type\": \"{}\",\n\"progress\": {},\n\"settings\": {},\n"
                  "\"tensors\": {},\n\"files\": {},\n\"pieces\": {}}}\n",
                  record.without_base ? 2 : 1, record.step, stored_name_of(record.export_type),
                  nlohmann::json(record.progress).dump(), nlohmann::json(record.settings).dump(),
                  lines(tensors, tensor_line), lines(files, file_line), lines(pieces, piece_line)));
}

Manifest Manifest::parse(std::string_view text, const std::string& origin) {
  if (seal_manifest(text.substr(text.find('\n') + 1)) != text) {
    throw DamagedCheckpoint(fmt::format("{} does not match its checksum", origin));
  }
  int64_t version = 0;
  try {
    const Json root = Json::parse(text, origin);
    version = root["version"].integer(1, kMaxNumber);
    if (version <= kCheckpointVersion) return read_manifest(root);
  } catch (const Refusal& refusal) {
    throw DamagedCheckpoint(refusal.what());
  }
  refuse("{} has version {}, and this release reads up to {}; use a later Spillway", origin, version,
         kCheckpointVersion);
}

}  // namespace spillway
