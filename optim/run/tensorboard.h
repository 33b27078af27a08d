#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <string_view>

#include "runtime/io/file.h"

namespace spillway {

// A new TensorBoard event file of scalars. Its three small messages are encoded here, which spares linking protobuf.
class EventFile {
 public:
  struct Scalar {
    std::string_view tag;
    double value = 0;
  };

  // TensorBoard drops what the folder's earlier files hold from `first_step` on.
  EventFile(const std::filesystem::path& folder, int64_t first_step);

  void add(int64_t step, std::initializer_list<Scalar> scalars);

 private:
  void write_event(int64_t step, std::string_view content);

  File file_;
  int64_t end_ = 0;
};

// The masked CRC-32C that TFRecord files use.
uint32_t record_checksum(std::string_view bytes);

}  // namespace spillway
