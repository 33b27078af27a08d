#include "optim/data/token_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <limits>

#include "runtime/base/error.h"
#include "runtime/base/hash.h"
#include "runtime/base/units.h"

namespace spillway::data {
namespace {

static_assert(std::endian::native == std::endian::little, "token files are little-endian and are used in place");

// The first byte is not UTF-8, so no text file starts like this.
constexpr std::string_view kMagic = "\x89SPWTOK\n";

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t reserved;
  uint64_t file_bytes;
  uint64_t records;
  uint64_t tokens;
  uint64_t tokenizer;
  uint64_t body_checksum;
  uint64_t header_checksum;

  uint64_t checksum() const { return Hash().add(bytes_of(*this).substr(0, offsetof(Header, header_checksum))).value(); }
};
static_assert(sizeof(Header) == 64);

struct RecordHeader {
  uint64_t length;
  uint32_t line;
  uint32_t flags;
};
static_assert(sizeof(RecordHeader) == 16);

constexpr uint32_t kHasLabels = 1;
constexpr uint32_t kIsText = 2;

[[noreturn]] void refuse_damaged(const std::string& name, const std::string& why) {
  refuse("the token file {} is damaged: {}; make it again with `spillway data`", name, why);
}

}  // namespace

bool is_token_file(const File& file) { return file.read(0, kMagic.size()) == kMagic; }

TokenWriter::TokenWriter(const File& file) : file_(file), flushed_(sizeof(Header)) {}

void TokenWriter::add(const TokenRecord& record) {
  const bool has_labels = !std::ranges::equal(record.ids, record.labels);
  const RecordHeader header{
      .length = record.ids.size(),
      .line = static_cast<uint32_t>(std::min<int64_t>(record.line, std::numeric_limits<uint32_t>::max())),
      .flags = (has_labels ? kHasLabels : 0) | (record.is_text ? kIsText : 0)};
  last_record_ = flushed_ + std::ssize(buffer_);
  last_length_ = header.length;
  ++records_;
  tokens_ += header.length;
  append(bytes_of(header));
  append(bytes_of(record.ids));
  if (has_labels) append(bytes_of(record.labels));
}

void TokenWriter::extend(std::span<const int32_t> ids) {
  append(bytes_of(ids));
  flush();
  last_length_ += ids.size();
  tokens_ += ids.size();
  file_.write(last_record_, bytes_of(last_length_));
}

void TokenWriter::finish(uint64_t tokenizer) {
  flush();
  Header header{.version = kTokenFileVersion,
                .file_bytes = static_cast<uint64_t>(flushed_),
                .records = records_,
                .tokens = tokens_,
                .tokenizer = tokenizer,
                .body_checksum = file_.hash(sizeof(Header))};
  kMagic.copy(header.magic, sizeof header.magic);
  header.header_checksum = header.checksum();
  file_.write(0, bytes_of(header));
}

void TokenWriter::append(std::string_view bytes) {
  buffer_ += bytes;
  if (std::ssize(buffer_) >= kMiB) flush();
}

void TokenWriter::flush() {
  file_.write(flushed_, buffer_);
  flushed_ += std::ssize(buffer_);
  buffer_.clear();
}

TokenFile::TokenFile(const File& file) : name_(file.name()), bytes_(file.size()) {
  Header header{};
  const std::string start = file.read(0, sizeof header);
  if (start.size() < sizeof header || !start.starts_with(kMagic)) refuse_damaged(name_, "it has no whole header");
  std::memcpy(&header, start.data(), sizeof header);
  if (header.version != kTokenFileVersion) {
    refuse("the token file {} is of version {}, and this program reads version {}; make it again with `spillway data`",
           name_, header.version, kTokenFileVersion);
  }
  if (header.header_checksum != header.checksum()) refuse_damaged(name_, "the header fails its checksum");
  if (header.file_bytes != static_cast<uint64_t>(bytes_)) {
    refuse_damaged(name_, fmt::format("it has {} bytes and should have {}", bytes_, header.file_bytes));
  }
  if (header.body_checksum != file.hash(sizeof header)) refuse_damaged(name_, "the tokens fail their checksum");
  records_ = header.records;
  tokens_ = header.tokens;
  tokenizer_ = header.tokenizer;

  void* data = mmap(nullptr, bytes_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) refuse("cannot map {} into memory: {}", name_, last_error());
  mapping_.reset(static_cast<const char*>(data), [data, bytes = bytes_](const char*) { munmap(data, bytes); });
}

void TokenFile::for_each(const std::function<void(const TokenRecord&)>& visit) const {
  std::string_view rest(mapping_.get() + sizeof(Header), bytes_ - sizeof(Header));
  uint64_t records = 0;
  uint64_t tokens = 0;
  while (!rest.empty()) {
    ++records;
    RecordHeader header{};
    if (rest.size() < sizeof header) refuse_damaged(name_, fmt::format("record {} is cut short", records));
    std::memcpy(&header, rest.data(), sizeof header);
    rest.remove_prefix(sizeof header);
    if (header.flags & ~(kHasLabels | kIsText)) {
      refuse_damaged(name_, fmt::format("record {} has the unknown flags {:#x}", records, header.flags));
    }
    const size_t lists = header.flags & kHasLabels ? 2 : 1;
    if (header.length > rest.size() / (lists * sizeof(int32_t))) {
      refuse_damaged(name_,
                     fmt::format("record {} claims {} tokens, more than the file holds", records, header.length));
    }
    const std::span words(reinterpret_cast<const int32_t*>(rest.data()), lists * header.length);
    visit({words.first(header.length), words.last(header.length), header.line, (header.flags & kIsText) != 0});
    rest.remove_prefix(words.size_bytes());
    tokens += header.length;
  }
  if (records != records_ || tokens != tokens_) {
    refuse_damaged(name_, fmt::format("it has {} records and {} tokens, and its header says {} and {}", records, tokens,
                                      records_, tokens_));
  }
}

void TokenFile::release_pages() const { madvise(const_cast<char*>(mapping_.get()), bytes_, MADV_DONTNEED); }

}  // namespace spillway::data
