#include "optim/update/update.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/backend_test.h"
#include "tests/support/training.h"

namespace spillway::test {
namespace {

// One tensor with its state, as one run of bytes: weights, gradients, then the planes.
class Tensor {
 public:
  Tensor(const StateFormat& format, const Table& weights)
      : format_(format),
        count_(weights.cols),
        padded_(round_up(count_, kBlockElements)),
        planes_(format, padded_),
        bytes(8 * padded_ + round_up(planes_.bytes, 16)) {
    const UpdateSpan view = span(bytes.data(), 0);
    with_master(format.master(), [&]<class Codec>(Codec) {
      for (int64_t i = 0; i < count_; ++i) {
        Codec::store(static_cast<float>(weights(0, i)), 0, reinterpret_cast<typename Codec::Weight*>(view.weights),
                     reinterpret_cast<typename Codec::Extra*>(view.extra), i);
      }
    });
  }

  // The padding gets NaN, which the update must not let in.
  void set_gradients(const Table& values) {
    std::fill_n(bytes.begin() + 4 * padded_, 4 * padded_, std::byte{0xff});
    values.store({bytes.data() + 4 * padded_, format_.gradients, 1, count_});
  }

  UpdateSpan span(std::byte* base, uint64_t step) const {
    std::byte* state = base + 8 * padded_;
    const auto plane = [&](int moment) {
      return MomentPlane{state + planes_.moments[moment], reinterpret_cast<uint16_t*>(state + planes_.tops[moment])};
    };
    return {.format = format_,
            .weights = base,
            .gradients = base + 4 * padded_,
            .extra = state + planes_.extra,
            .first_moments = plane(0),
            .second_moments = plane(1),
            .count = count_,
            .first_index = 0U - 256,  // Wraps within the tensor.
            .weight_key = RandomKey{step}.with(0),
            .moment_key = RandomKey{step}.with(1)};
  }

  void update_on(Device& device, const OptimizerOptions& options, int first, int steps, double gradient_factor) {
    std::byte* base = device.upload(bytes);
    for (int step = first; step < first + steps; ++step) {
      update(span(base, step),
             update_coefficients(options, format_.moments, options.learning_rate.after(step), step, gradient_factor),
             device.stream().cuda_stream());
    }
    bytes = device.download(base, bytes.size());
    device.download(Matrix{base});  // Throws if the update wrote outside.
    device.release();
  }

  Table weights() {
    Table values(1, count_);
    const UpdateSpan view = span(bytes.data(), 0);
    with_master(format_.master(), [&]<class Codec>(Codec) {
      for (int64_t i = 0; i < count_; ++i) {
        values(0, i) = Codec::load(reinterpret_cast<typename Codec::Weight*>(view.weights),
                                   reinterpret_cast<typename Codec::Extra*>(view.extra), i);
      }
    });
    return values;
  }

 private:
  StateFormat format_;
  int64_t count_;
  int64_t padded_;
  StatePlanes planes_;

 public:
  std::vector<std::byte> bytes;
};

constexpr OptimizerOptions kOptions{{1e-2, LearningRateShape::kLinear, 2, 10}, 0.8, 0.95, 1e-6, 0.1};

// As PyTorch's AdamW and SGD are documented.
struct Reference {
  void step(const Table& gradients, double factor, bool adam) {
    const double rate = kOptions.learning_rate.after(steps++);
    for (size_t i = 0; i < weights.values.size(); ++i) {
      const double g = gradients.values[i] * factor;
      double& m = first.values[i];
      double& v = second.values[i];
      m = kOptions.beta1 * m + (1 - kOptions.beta1) * g;
      v = kOptions.beta2 * v + (1 - kOptions.beta2) * g * g;
      const double direction = m / (1 - std::pow(kOptions.beta1, steps)) /
                               (std::sqrt(v / (1 - std::pow(kOptions.beta2, steps))) + kOptions.epsilon);
      weights.values[i] -= rate * (kOptions.weight_decay * weights.values[i] + (adam ? direction : g));
    }
  }

  Table weights;
  Table first{1, weights.cols};
  Table second{1, weights.cols};
  int steps = 0;
};

class Update : public BackendTest {};
ON_EACH_BACKEND(Update);

TEST_P(Update, FollowsAdamWAndSgdInEveryFormat) {
  constexpr int64_t kCount = 2305;
  for (const StateFormat& format : all_formats()) {
    SCOPED_TRACE(describe(format));
    const Table start = random_table(1, kCount, format.master_weights ? DType::kFp32 : format.weights, 1, 0.125);
    Tensor tensor(format, start);
    Reference reference{start};
    for (int step = 0; step < 6; ++step) {
      const Table gradients = random_table(1, kCount, format.gradients, 10 + step, 4);
      tensor.set_gradients(gradients);
      tensor.update_on(device(), kOptions, step, 1, 0.3);
      reference.step(gradients, 0.3, format.moments != Moments::kNone);
    }
    if (format.master_weights && (format.moments == Moments::kNone || format.moments == Moments::kFp32)) {
      EXPECT_EQ(mismatch(tensor.weights(), reference.weights, {.absolute = 1e-7}), "");
      continue;
    }
    // Small state is right to its precision, as a share of how far the weights moved.
    Table moved = tensor.weights();
    moved.add_at(0, 0, start, -1);
    reference.weights.add_at(0, 0, start, -1);
    const double of_moments = format.moments == Moments::kInt8 ? 0.0625 : roundoff(DType::kBf16);
    const double of_weights = format.master_weights ? 0 : 8 * roundoff(format.weights);
    EXPECT_LT(relative_distance(moved, reference.weights), of_moments + of_weights);
  }
}

TEST_P(Update, AThousandStepsBelowTheLastPlaceAddUp) {
  constexpr int64_t kCount = 2048;
  for (const StateFormat& format : all_formats()) {
    if (format.gradients != format.weights) continue;
    Tensor tensor(format, Table(1, kCount, 1));
    tensor.set_gradients(Table(1, kCount, 1));
    tensor.update_on(device(), {.learning_rate = {1e-5}}, 0, 1000, 1);
    const Table weights = tensor.weights();
    const bool exact = format.master_weights && (format.moments == Moments::kNone || format.moments == Moments::kFp32);
    EXPECT_NEAR(std::reduce(weights.values.begin(), weights.values.end()) / kCount, 0.99, exact ? 3e-5 : 6e-4)
        << describe(format);
  }
}

// On the CPU this compares the widest vector unit with the others; on the GPU, that with all of them.
TEST_P(Update, GivesTheBitsOfEveryVectorUnit) {
  for (const StateFormat& format : all_formats()) {
    for (const int64_t count : {1, 263, 33001}) {
      Tensor tensor(format, random_table(1, count, DType::kFp32, 1));
      for (int step = 0; step < 3; ++step) {
        // Magnitudes down to where the second moment underflows, and zeros.
        Table gradients = random_table(1, count, DType::kFp32, 2 + step);
        for (int64_t i = 0; i < count; i += 3) gradients(0, i) *= i % 15 == 12 ? 0 : std::ldexp(1, -(i % 80));
        tensor.set_gradients(gradients);
        const Tensor before = tensor;
        tensor.update_on(device(), kOptions, step, 1, 0.3);
        for (const VectorUnit unit : vector_units()) {
          Tensor other = before;
          update_on_cpu(other.span(other.bytes.data(), step),
                        update_coefficients(kOptions, format.moments, kOptions.learning_rate.after(step), step, 0.3),
                        unit);
          ASSERT_EQ(std::memcmp(other.bytes.data(), tensor.bytes.data(), other.bytes.size()), 0)
              << describe(format) << ", " << name_of(unit) << ", " << count << " elements, step " << step;
        }
      }
    }
  }
}

TEST(SplitMaster, LosesNoBitAndItsWeightIsTheNearest) {
  using Codec = MasterCodec<Master::kSplitBf16>;
  for (uint32_t high = 0; high < 0x10000; ++high) {
    for (const uint32_t low : {0U, 1U, 0x7fffU, 0x8000U, 0x8001U, 0xffffU}) {
      const float value = float_from(high << 16 | low);
      Bf16 weight{};
      int16_t rest = 0;
      Codec::store(value, 0, &weight, &rest, 0);
      ASSERT_EQ(bits_of(Codec::load(&weight, &rest, 0)), bits_of(value));
      if (low != 0x8000U && std::isfinite(value)) {
        ASSERT_EQ(weight.bits, narrow<Bf16>(value).bits);
      }
    }
  }
}

TEST(LearningRate, WarmsUpToItsPeakAndThenTakesItsShape) {
  const auto rates = [](LearningRateShape shape, int64_t warmup) {
    std::vector<float> values;
    for (int updates = 0; updates < 8; ++updates) {
      values.push_back(static_cast<float>(LearningRate{8, shape, warmup, 6}.after(updates)));
    }
    return values;
  };
  EXPECT_EQ(rates(LearningRateShape::kConstant, 0), std::vector<float>(8, 8));
  EXPECT_EQ(rates(LearningRateShape::kConstant, 4), (std::vector<float>{2, 4, 6, 8, 8, 8, 8, 8}));
  EXPECT_EQ(rates(LearningRateShape::kLinear, 2), (std::vector<float>{4, 8, 8, 6, 4, 2, 0, 0}));
  EXPECT_EQ(rates(LearningRateShape::kCosine, 3), (std::vector<float>{8.0F / 3, 16.0F / 3, 8, 8, 6, 2, 0, 0}));
  EXPECT_EQ(rates(LearningRateShape::kLinear, 8), (std::vector<float>{1, 2, 3, 4, 5, 6, 7, 8}));
}

TEST(Clipping, ScalesOnlyANormAboveTheLimit) {
  EXPECT_EQ(clip_factor(0.5, 1), 1);
  EXPECT_EQ(clip_factor(0, 1), 1);
  EXPECT_EQ(clip_factor(100, 0), 1);
  EXPECT_DOUBLE_EQ(clip_factor(4, 2), 2 / (4 + 1e-6));
}

TEST(LossScale, HalvesOnOverflowAndDoublesAfterAnUnbrokenRun) {
  LossScale scale{.scale = 8, .dynamic = true};
  for (const double expected : {4, 2}) {
    for (int step = 1; step < LossScale::kStepsToGrow; ++step) scale.on_finite();
    scale.on_overflow();
    EXPECT_EQ(scale.scale, expected);
  }
  for (int step = 0; step < 2 * LossScale::kStepsToGrow; ++step) scale.on_finite();
  EXPECT_EQ(scale.scale, 8);
}

TEST(LossScale, IsHopelessOnlyAfterTwentySkipsInARowAtTheLeastScale) {
  LossScale scale{.scale = 4, .dynamic = true};
  for (int step = 0; step < 2 + 19; ++step) scale.on_overflow();
  EXPECT_EQ(scale.scale, 1);
  scale.on_finite();
  for (int step = 0; step < 19; ++step) scale.on_overflow();
  EXPECT_FALSE(scale.hopeless());
  scale.on_overflow();
  EXPECT_TRUE(scale.hopeless());
}

TEST(LossScale, AFixedOneNeverMoves) {
  LossScale scale;
  for (int step = 0; step < LossScale::kStepsToGrow; ++step) scale.on_finite();
  scale.on_overflow();
  EXPECT_EQ(scale.scale, 1);
}

}  // namespace
}  // namespace spillway::test
