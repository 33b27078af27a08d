#include "optim/data/token_file.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <limits>
#include <utility>

#include "optim/data/bytes.h"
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
  uint32_t chat_template;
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
  uint16_t flags;
  uint16_t shard;
};
static_assert(sizeof(RecordHeader) == 16);

constexpr uint16_t kHasLabels = 1;
constexpr uint16_t kAllFlags = 2 * TokenRecord::kOtherStops - 1;

[[noreturn]] void refuse_damaged(const std::string& name, const std::string& why) {
  refuse("the token file {} is damaged: {}; make it again with `spillway data`", name, why);
}

}  // namespace

bool is_token_file(const File& file) { return file.read_up_to(0, kMagic.size()) == kMagic; }

TokenWriter::TokenWriter(File& file) : file_(file), flushed_(sizeof(Header)) {}

void TokenWriter::add(const TokenRecord& record) {
  const bool has_labels = !std::ranges::equal(record.ids, record.labels);
  const RecordHeader header{
      .length = record.ids.size(),
      .line = static_cast<uint32_t>(std::min<int64_t>(record.line, std::numeric_limits<uint32_t>::max())),
      .flags = static_cast<uint16_t>((has_labels ? kHasLabels : 0) | record.flags),
      .shard = static_cast<uint16_t>(record.shard > std::numeric_limits<uint16_t>::max() ? 0 : record.shard)};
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

void TokenWriter::finish(const TokenOrigin& origin) {
  flush();
  Header header{.version = kTokenFileVersion,
                .chat_template = origin.chat_template,
                .file_bytes = static_cast<uint64_t>(flushed_),
                .records = records_,
                .tokens = tokens_,
                .tokenizer = origin.tokenizer,
                .body_checksum = file_.hash(sizeof(Header))};
  kMagic.copy(header.magic, sizeof header.magic);
  header.header_checksum = header.checksum();
  file_.write(0, bytes_of(header));
}

void TokenWriter::append(std::string_view bytes) {
  // In pieces, since one record may be a whole corpus.
  for (size_t first = 0; first < bytes.size(); first += kMiB) {
    buffer_ += bytes.substr(first, kMiB);
    if (std::ssize(buffer_) >= kMiB) flush();
  }
}

void TokenWriter::flush() {
  file_.write(flushed_, buffer_);
  flushed_ += std::ssize(buffer_);
  buffer_.clear();
}

TokenFile::TokenFile(const File& file, std::string name) : name_(std::move(name)), bytes_(file.size()) {
  Header header{};
  const std::string start = file.read_up_to(0, sizeof header);
  if (start.size() < sizeof header || !start.starts_with(kMagic)) refuse_damaged(name_, "it has no whole header");
  std::memcpy(&header, start.data(), sizeof header);
  if (header.version < 1 || header.version > kTokenFileVersion) {
    refuse("the token file {} is of version {}, and this program reads up to {}; make it again with `spillway data`",
           name_, header.version, kTokenFileVersion);
  }
  if (header.header_checksum != header.checksum()) refuse_damaged(name_, "the header fails its checksum");
  if (header.file_bytes != static_cast<uint64_t>(bytes_)) {
    refuse_damaged(name_, fmt::format("it has {} bytes and should have {}", bytes_, header.file_bytes));
  }
  if (header.body_checksum != file.hash(sizeof header)) refuse_damaged(name_, "the tokens fail their checksum");
  records_ = header.records;
  tokens_ = header.tokens;
  version_ = header.version;
  origin_ = {header.tokenizer, header.chat_template};

  void* data = mmap(nullptr, bytes_, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) refuse("cannot map {} into memory: {}", name_, last_error());
  const auto held = std::make_shared<File>(fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 0), file.path());
  mapping_.reset(static_cast<const char*>(data), [data, bytes = bytes_, held](const char*) { munmap(data, bytes); });
}

void TokenFile::for_each(const std::function<void(const TokenRecord&)>& visit) const {
  std::string_view rest(mapping_.get() + sizeof(Header), bytes_ - sizeof(Header));
  uint64_t records = 0;
  uint64_t tokens = 0;
  bool pair_is_open = false;
  while (!rest.empty()) {
    ++records;
    RecordHeader header{};
    if (rest.size() < sizeof header) refuse_damaged(name_, fmt::format("record {} is cut short", records));
    std::memcpy(&header, rest.data(), sizeof header);
    rest.remove_prefix(sizeof header);
    if (header.flags & ~kAllFlags) {
      refuse_damaged(name_, fmt::format("record {} has the unknown flags {:#x}", records, header.flags));
    }
    const size_t lists = header.flags & kHasLabels ? 2 : 1;
    if (header.length > rest.size() / (lists * sizeof(int32_t))) {
      refuse_damaged(name_,
                     fmt::format("record {} claims {} tokens, more than the file holds", records, header.length));
    }
    const std::span words(reinterpret_cast<const int32_t*>(rest.data()), lists * header.length);
    const TokenRecord record{words.first(header.length), words.last(header.length), header.line,
                             static_cast<uint16_t>(header.flags & ~kHasLabels), header.shard};
    if (record.is(TokenRecord::kRejected) != std::exchange(pair_is_open, record.is(TokenRecord::kChosen)) ||
        (pair_is_open && (record.is(TokenRecord::kRejected) || rest.size() == words.size_bytes()))) {
      refuse_damaged(name_, fmt::format("record {} is half of a pair", records));
    }
    visit(record);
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
