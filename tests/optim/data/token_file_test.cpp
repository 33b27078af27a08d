#include "optim/data/token_file.h"

#include <cstring>

#include "optim/data/preview.h"
#include "optim/data/shuffle.h"
#include "runtime/base/hash.h"
#include "tests/optim/data/support.h"
#include "tests/runtime/io/file_size_limit.h"

namespace spillway::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class TokenFiles : public DataTest {
 protected:
  std::string version1 = read_file(fixture("data/version1.tokens"));

  // Running text of the ids 0, 1, 2 and so on, written in two parts.
  std::string text_file(int32_t length) {
    Ids ids;
    for (int32_t i = 0; i < length; ++i) ids.push_back(i);
    File file = File::in_memory();
    data::TokenWriter writer(file);
    writer.add({.flags = data::TokenRecord::kText});
    writer.extend(std::span(ids).first(1));
    writer.extend(std::span(ids).subspan(1));
    writer.finish({.tokenizer = 1});
    return file.read_up_to(0, file.size());
  }

  void write_tokens(const std::filesystem::path& out) { write_token_file(data::Corpus(options, notify), options, out); }
};

// Makes the size and the checksums right, so that damage reaches the checks behind them.
void seal(std::string& file) {
  const auto put = [&](size_t offset, uint64_t value) { std::memcpy(&file[offset], &value, sizeof value); };
  put(16, file.size());
  put(48, Hash().add(std::string_view(file).substr(64)).value());
  put(56, Hash().add(std::string_view(file).substr(0, 56)).value());
}

// Some bytes replaced, and now and then the end cut off.
std::string mutated(std::string file, uint64_t seed, std::string_view bytes, size_t least_size) {
  uint64_t counter = 0;
  const auto below = [&](uint64_t limit) { return data::random_bits(seed, counter++) % limit; };
  for (uint64_t changes = 1 + below(3); changes > 0; --changes) {
    const uint64_t position = below(file.size());
    file[position] = bytes[below(bytes.size())];
  }
  if (below(4) == 0) file.resize(least_size + below(file.size() - least_size));
  return file;
}

TEST_F(TokenFiles, OfVersion1StillRead) {
  const Dataset dataset = open(version1, "rows.tokens");
  EXPECT_THAT(ids_of(dataset), ElementsAre(Ids{1, 2, 3}, Ids{4, 5, 6, 7}));
  EXPECT_THAT(labels_of(dataset), ElementsAre(Ids{1, 2, 3}, Ids{-100, -100, 6, 7}));
}

TEST_F(TokenFiles, AreWrittenWholeOrNotAtAll) {
  const std::filesystem::path out = folder / "out/rows.tokens";
  write_file(out, text_file(2));
  options.sources = {fixture("data/rows.jsonl")};
  write_tokens(out);
  const std::string written = read_file(out);
  EXPECT_EQ(written.substr(64), version1.substr(64));

  options.sources.push_back(options.sources[0]);
  const auto write_too_much = [&] {
    const data::Corpus corpus(options, notify);
    const FileSizeLimit limit(100);
    write_token_file(corpus, options, out);
  };
  EXPECT_THROW(write_too_much(), Error);
  EXPECT_EQ(read_file(out), written);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / "out"), {}), 1);
}

TEST_F(TokenFiles, NeverReplaceAnotherKindOfFile) {
  open(numbered_rows({2}));
  EXPECT_THAT(refusal_of([&] { write_tokens(folder / "rows.jsonl"); }), HasSubstr("is not a token file"));
  EXPECT_EQ(read_file(folder / "rows.jsonl"), numbered_rows({2}));
}

TEST_F(TokenFiles, RefuseEveryFlippedByteAndEveryCut) {
  const ScopedVariable python("SPILLWAY_PYTHON", (folder / "absent").c_str());
  for (size_t i = 0; i < version1.size(); ++i) {
    std::string flipped = version1;
    flipped[i] ^= 1;
    EXPECT_THROW(open(flipped, "rows.tokens"), Refusal) << i;
    EXPECT_THROW(open(version1.substr(0, i), "rows.tokens"), Refusal) << i;
  }
  version1[8] = 3;
  EXPECT_THAT(refusal(version1), HasSubstr("is of version 3"));
}

TEST_F(TokenFiles, CutLongTextSoThatEveryTokenIsATargetOnce) {
  options.seq_len = 4;
  EXPECT_THAT(ids_of(open(text_file(4))), ElementsAre(Ids{0, 1, 2, 3}));
  EXPECT_THAT(ids_of(open(text_file(7))), ElementsAre(Ids{0, 1, 2, 3}, Ids{3, 4, 5, 6}));
  const Dataset dataset = open(text_file(8));
  EXPECT_THAT(ids_of(dataset), ElementsAre(Ids{0, 1, 2, 3}, Ids{3, 4, 5, 6}, Ids{6, 7}));
  EXPECT_EQ(dataset.stats().targets, 7);
  EXPECT_EQ(dataset.stats().split_rows, 1);
  EXPECT_TRUE(notes.empty());
}

TEST_F(TokenFiles, MayBeEmptiedOnceTheyAreOpen) {
  options.vocabulary = 3 << 20;
  options.seq_len = 1 << 20;
  for (const int32_t length : {100, 3 << 20}) {  // One is held in memory, and one in the cache.
    const Dataset dataset = open(text_file(length), "rows.tokens");
    write_file(folder / "rows.tokens", "");
    EXPECT_EQ(dataset.row(dataset.stats().rows - 1).ids.back(), length - 1);
  }
}

TEST_F(TokenFiles, OfVersion1OpenOnlyWithTheirTokenizer) {
  options.model_folder = fixture("data/model");
  options.sources = {fixture("data/version1_chats.tokens")};
  options.seq_len = 100;
  EXPECT_EQ(Dataset::open(options, notify).stats().rows, 1);
  const ChatTokens found = data::Corpus(options, notify).chat_tokens(options.model_folder);
  EXPECT_THAT(found.ends_of_turn, ElementsAre(1));
  EXPECT_THAT(found.markup, ElementsAre(0, 1));
  EXPECT_TRUE(notes.empty());
  write_file(folder / "other/tokenizer.json", "{}");
  options.model_folder = folder / "other";
  EXPECT_THAT(refusal_of([&] { Dataset::open(options, notify); }), HasSubstr("made with other tokenizer"));
}

TEST_F(TokenFiles, AndJsonAreReadOrRefusedWhenFuzzed) {
  using namespace std::string_view_literals;
  const ScopedVariable python("SPILLWAY_PYTHON", (folder / "absent").c_str());
  int read = 0;
  int refused = 0;
  const auto attempt = [&](const std::string& file) {
    try {
      for (const Ids& row : ids_of(open(file))) {
        ASSERT_LE(std::ssize(row), options.seq_len);
        for (const int32_t id : row) ASSERT_TRUE(id >= 0 && id < options.vocabulary);
      }
      ++read;
    } catch (const Refusal&) {
      ++refused;
    }
  };
  const std::string json = read_file(fixture("data/rows.jsonl"));
  for (uint64_t seed = 0; seed < 1500; ++seed) {
    std::string file = mutated(version1, seed, "\0\1\2\3\4\x40\x7f\x80\xff"sv, 64);
    seal(file);
    attempt(file);
    attempt(mutated(json, seed, "{}[]\",:\\-9e \n\rN\0\xef\xff"sv, 0));
  }
  EXPECT_GT(read, 100);
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace spillway::test
