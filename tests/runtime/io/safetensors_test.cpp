#include <random>
#include <thread>

#include "runtime/base/units.h"
#include "runtime/io/safetensors_reader.h"
#include "runtime/io/safetensors_writer.h"
#include "tests/runtime/io/refusal.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

using testing::ElementsAre;

std::string file_with(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + std::string(data_bytes, '\0');
}

std::string entry(std::string_view name, std::string_view type, std::string_view shape, std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, type, shape, offsets);
}

class Safetensors : public testing::Test {
 protected:
  std::function<void()> opening(const std::string& content) const {
    return [this, content] {
      write_file(path_, content);
      SafetensorsReader reader(path_);
    };
  }
  std::function<void()> opening(const std::string& entries, size_t data_bytes) const {
    return opening(file_with("{" + entries + "}", data_bytes));
  }

  ScratchFolder folder_;
  std::filesystem::path path_ = folder_ / "w.safetensors";
};

TEST_F(Safetensors, ReadsEachTypeAsTheFormatLaysItOut) {
  const std::string entries = entry("b", "BF16", "2", "0,4") + "," + entry("h", "F16", "1,1", "4,6") + "," +
                              entry("f", "F32", "", "6,10") + "," + entry("none", "F32", "0,3", "6,6");
  write_file(path_, file_with("{" + entries + "}", 0) + std::string("\x80\x3f\x20\xc0\x00\x3e\x00\x00\x40\x40", 10));
  const SafetensorsReader reader(path_);
  EXPECT_THAT(reader.read_all("b"), ElementsAre(1.0F, -2.5F));
  EXPECT_THAT(reader.read_all("h"), ElementsAre(1.5F));
  EXPECT_THAT(reader.read_all("f"), ElementsAre(3.0F));
  EXPECT_THAT(reader.read_all("none"), ElementsAre());
}

TEST_F(Safetensors, ThreadsWriteAndReadPiecesInAnyOrder) {
  constexpr int64_t kPiece = 150'001;  // Larger than either side's buffer, and odd.
  constexpr int kThreads = 3;
  std::vector<float> values(kThreads * kPiece);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 251);
  const std::vector<std::string> types = {"BF16", "F16", "F32"};
  const auto on_threads = [&](const auto& body) {
    std::vector<std::jthread> threads;
    for (int i = kThreads - 1; i >= 0; --i) threads.emplace_back(body, i * kPiece);
  };

  std::vector<StoredTensor> tensors;
  for (const std::string& type : types) tensors.push_back({"\"" + type, type, {kThreads, kPiece}});
  SafetensorsWriter writer(path_, tensors, {{"step", "7"}});
  for (const StoredTensor& tensor : tensors) {
    on_threads([&](int64_t first) { writer.write(tensor.name, first, std::span(values).subspan(first, kPiece)); });
  }
  writer.finish();

  const SafetensorsReader reader(path_);
  EXPECT_EQ(reader.metadata().at("step"), "7");
  ASSERT_EQ(reader.tensors().size(), types.size());
  for (const StoredTensor& tensor : reader.tensors()) {
    std::vector<float> back(values.size(), -1);
    on_threads([&](int64_t first) { reader.read(tensor.name, first, std::span(back).subspan(first, kPiece)); });
    EXPECT_TRUE(back == values) << tensor.name;
    EXPECT_EQ(tensor.offset % (stored_bits(tensor.type) / 8), 0) << tensor.name;
  }
}

TEST_F(Safetensors, TheLastRowsOfAFileOver4GiBAreRight) {
  // Only the ends are written, so the file stays sparse.
  const Shape shape = {(int64_t{1} << 21) + 3, 1024};
  const int64_t last_row = element_count(shape) - 1024;
  std::vector<float> row(1024);
  for (size_t i = 0; i < row.size(); ++i) row[i] = static_cast<float>(i % 200 + 1);
  {
    SafetensorsWriter writer(path_, {{"big", "BF16", shape}, {"after", "BF16", {1024}}});
    writer.write("big", last_row, row);
    writer.write("after", 0, row);
  }
  const SafetensorsReader reader(path_);
  EXPECT_GT(reader.find("after")->offset, 4 * kGiB);
  EXPECT_EQ(reader.read_all("after"), row);
  std::vector<float> back(1024);
  reader.read("big", last_row, back);
  EXPECT_EQ(back, row);
  reader.read("big", last_row - (int64_t{1} << 31), back);
  EXPECT_EQ(back, std::vector<float>(1024));
}

TEST_F(Safetensors, PiecesOutsideATensorAndUnwrittenPiecesFail) {
  SafetensorsWriter writer(path_, {{"a", "F16", {4}}, {"ids", "I16", {1}}});
  std::vector<float> three(3);
  EXPECT_THAT([&] { writer.write("a", 2, three); }, Fails("tensor a", "3 elements from 2"));
  EXPECT_THAT([&] { writer.write("a", -1, three); }, Fails("tensor a"));
  EXPECT_THAT([&] { writer.write("b", 0, three); }, Fails("no tensor b"));
  const int16_t id = -7;
  writer.write_bytes("ids", 0, std::as_bytes(std::span(&id, 1)));
  writer.write("a", 1, three);
  EXPECT_THAT([&] { writer.finish(); }, Fails("tensor a got 6 of its 8 bytes"));

  const SafetensorsReader reader(path_);
  EXPECT_THAT([&] { reader.read("a", 2, three); }, Fails("tensor a", "3 elements from 2"));
  EXPECT_THAT([&] { reader.read("a", -1, three); }, Fails("tensor a"));
  EXPECT_THAT([&] { reader.read_all("ids"); }, Fails("ids is I16"));
  int16_t back = 0;
  reader.read_bytes(*reader.find("ids"), 0, std::as_writable_bytes(std::span(&back, 1)));
  EXPECT_EQ(back, id);
}

TEST_F(Safetensors, RefusesDamagedFiles) {
  const std::string a = entry("a", "F32", "2", "0,8");
  EXPECT_NO_THROW(opening(a, 8)());
  EXPECT_THAT(opening(a, 7), IsRefused("w.safetensors is cut short"));
  EXPECT_THAT(opening(a, 9), IsRefused("w.safetensors is too long"));
  EXPECT_THAT(opening(""), IsRefused("cut short"));
  EXPECT_THAT(opening(file_with("{" + a + "}", 0).substr(0, 20)), IsRefused("its header alone"));
  EXPECT_THAT(opening("<!DOCTYPE html>"), IsRefused("not a safetensors file", "limit of 100000000"));
  EXPECT_THAT(opening("version 1\noid sha256:00\n"), IsRefused("git lfs pull"));
  EXPECT_THAT(opening(file_with("null", 0)), IsRefused("must be an object"));
  EXPECT_THAT(opening(a + "," + entry("b", "F32", "2", "4,12"), 12), IsRefused("tensor b starts"));
  EXPECT_THAT(opening(a + "," + entry("a", "F32", "2", "8,16"), 16), IsRefused("tensor a starts"));
  EXPECT_THAT(opening(entry("a", "F32", "3", "0,8"), 8), IsRefused("a.data_offsets", "takes 12 bytes"));
  EXPECT_THAT(opening(entry("a", "F32", "2", "8"), 8), IsRefused("a start and an end"));
  EXPECT_THAT(opening(entry("a", "F33", "2", "0,8"), 8), IsRefused("a.dtype is \"F33\""));
  EXPECT_THAT(opening(entry("a", "F32", "-2", "0,8"), 8), IsRefused("a.shape[0] is -2"));
  EXPECT_THAT(opening(entry("a", "F32", "4294967296,4294967296,0", "0,0"), 0), IsRefused("a.shape"));
  EXPECT_THAT(opening(entry("a", "U8", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1", "0,1"), 1), IsRefused("at most 16"));
}

TEST_F(Safetensors, RefusesTooManyTensors) {
  std::string entries = R"("last":0)";
  for (int64_t i = 0; i < kMaxStoredTensors; ++i) entries += ",\"" + std::to_string(i) + "\":0";
  EXPECT_THAT(opening(entries, 0), IsRefused("500001 tensors"));
}

TEST_F(Safetensors, AMutatedFileIsRefusedOrWhollyReadable) {
  const std::string valid = file_with(R"({"__metadata__":{"format":"pt"},)" + entry("a", "F32", "2,3", "0,24") + "," +
                                          entry("b", "BF16", "4", "24,32") + "," + entry("c", "I64", "", "32,40") + "}",
                                      40);
  const std::vector<std::string> splices = {
      "0",  "-1", "9",   "4611686018427387904", "18446744073709551615", "1e400", "[", "]", "{", "}", "\"",
      "\\", ",",  "null"};
  std::mt19937 random(1);
  int opened = 0;
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string header = valid.substr(8, valid.size() - 48);
    for (unsigned edits = random() % 3; edits > 0; --edits) {
      header.replace(random() % header.size(), random() % 3, splices[random() % splices.size()]);
    }
    std::string content = file_with(header, 40);
    if (random() % 3 == 0) content[random() % content.size()] ^= static_cast<char>(1 << random() % 8);
    if (random() % 10 == 0) content.resize(random() % content.size());
    std::filesystem::remove(path_);
    write_file(path_, content);
    try {
      const SafetensorsReader reader(path_);
      for (const StoredTensor& tensor : reader.tensors()) {
        ASSERT_LE(tensor.offset + tensor.bytes, std::ssize(content));
        if (dtype_of_stored(tensor.type)) reader.read_all(tensor.name);
      }
      ++opened;
    } catch (const Refusal&) {
      ++refused;
    }
  }
  EXPECT_GT(opened, 500);
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace spillway::test
