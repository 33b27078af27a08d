#include "optim/data/text_input.h"

#include <cstring>

#include "optim/data/source.h"
#include "runtime/base/printable.h"
#include "runtime/base/units.h"
#include "runtime/io/json.h"

namespace spillway::data {

constexpr int64_t kBlockBytes = 64 * kKiB;

bool is_plain_json(const File& file) {
  const std::string extension = lower_case_extension(file.path());
  if (extension == ".csv" || extension == ".tsv") return false;
  std::string start(without_byte_order_mark(file.read_up_to(0, kBlockBytes)));
  std::erase_if(start, [](char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; });
  return start.starts_with("{\"") || start.starts_with("[{\"");
}

void TextInput::open(const std::filesystem::path& path) {
  name_ = printable(path.string());
  offset_ = 0;
  has_rows_ = true;
  if (is_plain_json(json_.emplace(File::open(path)))) return;
  json_.reset();
  if (!python_) python_.emplace(DataOptions(), notify_);
  python_->send("open", {path.native()});
  has_rows_ = python_->receive() == "rows";
}

std::string TextInput::next() {
  if (json_) {
    std::string block = json_->read_up_to(offset_, kBlockBytes);
    offset_ += std::ssize(block);
    return block;
  }
  if (!python_) return {};
  python_->send("more", {});
  std::string answer = python_->receive();
  if (answer.size() < sizeof offset_) fail("the reader's answer is cut");
  std::memcpy(&offset_, answer.data(), sizeof offset_);
  return answer.erase(0, sizeof offset_);
}

std::string read_as_utf8(const std::filesystem::path& path, int64_t max_bytes) {
  const std::string bytes = read_text(path, max_bytes);
  if (bytes.find('\0') == bytes.npos) return std::string(without_byte_order_mark(bytes));
  Python python({}, nullptr);
  python.send("text", {path.native()});
  return python.receive();
}

}  // namespace spillway::data
