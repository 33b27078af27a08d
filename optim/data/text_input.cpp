#include "optim/data/text_input.h"

#include <iconv.h>

#include "runtime/base/error.h"
#include "runtime/base/printable.h"
#include "runtime/base/units.h"

namespace spillway::data {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kBlockBytes = 64 * kKiB;

void refuse_other_formats(std::string_view start, const std::string& name) {
  struct Format {
    std::string_view magic, what, remedy;
  };
  constexpr std::string_view kExport = "export it as JSONL, for example with to_json in pandas or datasets";
  constexpr Format kFormats[] = {{"\x1f\x8b", "compressed", "unpack it with gunzip"},
                                 {"\x28\xb5\x2f\xfd", "compressed", "unpack it with unzstd"},
                                 {"\xfd\x37zXZ", "compressed", "unpack it with unxz"},
                                 {"PK\x03\x04", "a zip archive or an office document", "save it as JSONL or text"},
                                 {"%PDF-", "a PDF document", "extract its text first"},
                                 {"PAR1\x15", "a Parquet table", kExport},
                                 {"ARROW1\0"sv, "an Arrow table", kExport},
                                 {"\xff\xff\xff\xff", "an Arrow table", kExport}};
  for (const Format& format : kFormats) {
    if (start.starts_with(format.magic)) refuse("{} is {}; {}", name, format.what, format.remedy);
  }
}

struct Encoding {
  const char* name;  // Null for UTF-8.
  int64_t mark_bytes;
};

Encoding encoding_of(std::string_view start) {
  if (start.starts_with("\xef\xbb\xbf")) return {nullptr, 3};
  if (start.starts_with("\xff\xfe\0\0"sv)) return {"UTF-32LE", 4};
  if (start.starts_with("\0\0\xfe\xff"sv)) return {"UTF-32BE", 4};
  if (start.starts_with("\xff\xfe")) return {"UTF-16LE", 2};
  if (start.starts_with("\xfe\xff")) return {"UTF-16BE", 2};
  // With no mark only JSON is safe to recognise: it starts with a bracket.
  if (start.starts_with("{\0"sv) || start.starts_with("[\0"sv)) return {"UTF-16LE", 0};
  if (start.starts_with("\0{"sv) || start.starts_with("\0["sv)) return {"UTF-16BE", 0};
  return {nullptr, 0};
}

}  // namespace

TextInput::TextInput(const File& file) : file_(file), converter_(nullptr, iconv_close) {
  const std::string start = file.read(0, 8);
  refuse_other_formats(start, name());
  const Encoding encoding = encoding_of(start);
  offset_ = encoding.mark_bytes;
  if (encoding.name == nullptr) return;
  const iconv_t converter = iconv_open("UTF-8", encoding.name);
  if (converter == reinterpret_cast<iconv_t>(-1)) refuse("{} is in {}; save it as UTF-8", name(), encoding.name);
  converter_.reset(converter);
}

std::string TextInput::next() {
  while (true) {
    const std::string block = file_.read(offset_, kBlockBytes);
    offset_ += std::ssize(block);
    std::string raw = std::exchange(unfinished_, {}) + block;
    if (converter_) raw = convert(std::move(raw));
    std::string text = normalise(raw, block.empty());
    if (!unfinished_.empty() && (block.empty() || unfinished_.size() >= 4)) {
      refuse("{}:{}: a character is broken or cut short; save the file again, as UTF-8", name(), line_);
    }
    if (!text.empty() || block.empty()) return text;
  }
}

std::string TextInput::convert(std::string raw) {
  std::string text(2 * raw.size(), '\0');
  char* from = raw.data();
  char* to = text.data();
  size_t left = raw.size();
  size_t room = text.size();
  iconv(converter_.get(), &from, &left, &to, &room);  // Whatever stops it leaves bytes over, which next() judges.
  unfinished_.assign(from, left);
  text.resize(text.size() - room);
  return text;
}

std::string TextInput::normalise(std::string_view text, bool last) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const char first = text[0];
    const size_t length = first > 0 && first < 0x7f ? 1 : utf8_length(text);
    if (length == 0 && text.size() < 4 && !last) {
      unfinished_ = text;
      break;
    }
    if (length == 0 || first == '\0') {
      refuse(
          "{}:{}: the byte 0x{:02x} is not UTF-8 text; save the file as UTF-8, for example with iconv -f {} -t UTF-8",
          name(), line_, static_cast<uint8_t>(first), first == '\0' ? "UTF-16" : "WINDOWS-1252");
    }
    if (first == '\r' || (first == '\n' && !after_return_)) {
      result += '\n';
      ++line_;
    } else if (first != '\n') {
      for (size_t i = 0; i < length; ++i) result += text[i];
    }
    after_return_ = first == '\r';
    text.remove_prefix(length);
  }
  return result;
}

}  // namespace spillway::data
