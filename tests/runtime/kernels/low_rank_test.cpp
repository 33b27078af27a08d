// The products with an adapter's B, against double precision.

#include "runtime/kernels/low_rank.h"
#include "tests/support/backend_test.h"

namespace spillway::test {
namespace {

struct Shapes {
  int64_t tokens;
  std::vector<std::pair<int64_t, int64_t>> parts;  // Widths and ranks. Eight columns follow each that none has.
};

const std::vector<Shapes>& all_shapes() {
  static const std::vector<Shapes> shapes = {
      {1, {{8, 8}}}, {77, {{1096, 16}, {72, 8}}}, {300, {{520, 32}, {64, 24}, {8, 16}, {256, 8}}}};
  return shapes;
}

class LowRankProducts : public BackendTest {
 protected:
  struct Operands {
    Table wide;
    Table down;
    std::vector<Table> ups;
    Matrix whole;
    Matrix down_gradient;
    std::vector<LowRankPart> parts;
    std::vector<std::pair<int64_t, int64_t>> starts;  // In `wide` and in `down`.

    Table wide_of(size_t i) const { return wide.block(0, wide.rows, starts[i].first, ups[i].rows); }
    Table down_of(size_t i) const { return down.block(0, down.rows, starts[i].second, ups[i].cols); }
  };

  Operands upload(const Shapes& shapes, DType type) {
    std::vector<std::pair<int64_t, int64_t>> starts = {{0, 0}};
    for (const auto& [width, rank] : shapes.parts)
      starts.emplace_back(starts.back().first + width + 8, starts.back().second + rank);
    Operands all{random_table(shapes.tokens, starts.back().first, type, 1),
                 random_table(shapes.tokens, starts.back().second, type, 2)};
    all.starts = starts;
    all.whole = device().upload(all.wide, type, View::kStrided);
    all.down_gradient = device().blank(type, all.down.rows, all.down.cols);
    const Matrix down = device().upload(all.down, type);
    for (size_t i = 0; i < shapes.parts.size(); ++i) {
      const auto [width, rank] = shapes.parts[i];
      all.ups.push_back(random_table(width, rank, type, 3 + i));
      all.parts.push_back({all.whole.columns(starts[i].first, width), down.columns(starts[i].second, rank),
                           device().upload(all.ups[i], type), 0.75F + static_cast<float>(i),
                           all.down_gradient.columns(starts[i].second, rank)});
    }
    return all;
  }
};
ON_EACH_BACKEND(LowRankProducts);

TEST_P(LowRankProducts, AddOrWriteEachTermInItsOwnColumns) {
  using enum DType;
  for (const auto& [type, accumulate] : {std::pair(kBf16, true), {kBf16, false}, {kFp16, true}, {kFp16, false}}) {
    for (const Shapes& shapes : all_shapes()) {
      const Operands all = upload(shapes, type);
      Table expected = all.wide;
      for (size_t i = 0; i < all.parts.size(); ++i) {
        if (!accumulate) expected.add_at(0, all.starts[i].first, all.wide_of(i), -1);
        expected.add_at(0, all.starts[i].first, product(all.down_of(i), all.ups[i].transposed(), all.parts[i].scale));
      }
      kernels().of<LowRankKernels>().terms(all.parts, accumulate);
      EXPECT_EQ(mismatch(device().download(all.whole), expected, rounded(type)), "") << shapes.tokens;
    }
  }
}

TEST_P(LowRankProducts, GiveBothGradients) {
  using enum DType;
  for (const auto& [type, gradient_type] :
       {std::pair(kBf16, kBf16), std::pair(kBf16, kFp32), std::pair(kFp16, kFp16)}) {
    for (const Shapes& shapes : all_shapes()) {
      Operands all = upload(shapes, type);
      Table of_down(all.down.rows, all.down.cols);
      std::vector<Table> of_ups;
      int64_t strips = 0;
      for (size_t i = 0; i < all.parts.size(); ++i) {
        LowRankPart& part = all.parts[i];
        of_down.add_at(0, all.starts[i].second, product(all.wide_of(i), all.ups[i], part.scale));
        of_ups.push_back(product(all.wide_of(i).transposed(), all.down_of(i), part.scale));
        strips += LowRankKernels::strips(part.up.rows, part.up.cols);
        // The first is written afresh, the second added to, and the third frozen.
        const Table earlier = random_table(part.up.rows, part.up.cols, gradient_type, 9);
        if (i != 2) part.up_gradient = {device().upload(earlier, gradient_type), i % 2 == 1, {5}};
        if (i % 2 == 1) of_ups.back().add_at(0, 0, earlier);
      }
      const int64_t bytes = LowRankKernels::workspace_bytes(shapes.tokens, strips);
      const Matrix workspace = device().blank(kFp32, 1, bytes / 4);
      kernels().of<LowRankKernels>().gradients(all.parts, {workspace.data, static_cast<size_t>(bytes)});
      EXPECT_EQ(mismatch(device().download(all.down_gradient), of_down, rounded(type)), "") << shapes.tokens;
      for (size_t i = 0; i < all.parts.size(); ++i) {
        if (i == 2) continue;
        const Table actual = device().download(all.parts[i].up_gradient.values);
        EXPECT_EQ(mismatch(actual, of_ups[i], rounded(gradient_type, 1 + i % 2)), "")
            << shapes.tokens << ", part " << i;
      }
    }
  }
}

}  // namespace
}  // namespace spillway::test
