#include "runtime/kernels/decode.h"

#include <vector>

#include "runtime/base/quantise.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

using Decoding = BackendTest;
ON_EACH_BACKEND(Decoding);

TEST_P(Decoding, GivesTheValuesOfTheCodesFromAnyElementOn) {
  constexpr int64_t kElements = 20480;
  const Table table = random_table(1, kElements, DType::kFp32, 1);
  std::vector<float> values(table.values.begin(), table.values.end());
  for (size_t i = 0; i < values.size(); ++i) values[i] *= static_cast<float>(1 + i / 32 % 7);  // Scales differ.
  for (const Codes codes : {Codes::kNf4, Codes::kFp8, Codes::kMxfp4}) {
    std::vector<std::byte> blocks(Encoding{.codes = codes}.bytes(kElements));
    quantise(codes, values, blocks.data(), 0);
    for (const DType type : kTypes) {
      for (const auto& [first, count] : {std::pair<int64_t, int64_t>(0, kElements), {328, 9000}, {61, 700}}) {
        std::vector<float> expected(count);
        dequantise({type, codes}, blocks.data(), first, expected);
        const Matrix out = device().blank(type, 1, count);
        kernels().of<DecodeKernels>().decode(codes, device().upload(blocks), first, out);
        EXPECT_EQ(mismatch(device().download(out), Table(expected)), "")
            << name_of(codes) << " to " << name_of(type) << " from " << first;
      }
    }
  }
}

}  // namespace
}  // namespace spillway::test
