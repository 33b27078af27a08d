#include "optim/run/driven_session.h"

#include <gmock/gmock.h>

#include "tests/runtime/io/file_size_limit.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Driven : public testing::Test {
 protected:
  static DrivenSession open(const std::function<void(Settings&)>& change = {}) {
    Settings settings{
        .model = fixture("models/llama"), .seq_len = 8, .batch = 2, .deterministic = true, .device = DeviceKind::kCpu};
    if (change) change(settings);
    return {settings, [](const std::string&) {}};
  }

  double step(DrivenSession& session) const {
    const double loss = session.forward_backward(data_).loss;
    session.update(1e-2);
    return loss;
  }

  const std::vector<int32_t> ids_ = {5, 9, 2, 7, 7, 1};
  const std::vector<float> weights_ = {0.5F, 0, -0.25F, 1, 1};
  const Datum long_{std::span(ids_).first(5), std::span(ids_).last(5), weights_};
  const Datum short_{std::span(ids_).first(2), std::span(ids_).subspan(1, 2), std::span(weights_).first(2)};
  const std::vector<Datum> data_ = {long_, short_, long_, long_, short_, short_, long_};
  ScratchFolder scratch_;
};

TEST_F(Driven, LogProbabilitiesComeInTheRowsOrderWhateverTheirWeights) {
  DrivenSession session = open();
  const std::vector<float> alone = session.forward({&long_, 1}).log_probabilities;
  const std::vector<float> all = session.forward(data_).log_probabilities;
  auto next = all.begin();
  for (const Datum& datum : data_) {
    for (size_t i = 0; i < datum.tokens.size(); ++i) EXPECT_NEAR(*next++, alone[i], 1e-5);
  }
  EXPECT_EQ(next, all.end());
  EXPECT_LT(alone[1], -1);
}

TEST_F(Driven, ItResumesWithTheBitsOfASessionThatWentOn) {
  DrivenSession first = open();
  step(first);
  first.save(scratch_ / "saved");
  EXPECT_THAT([&] { first.save(scratch_ / "saved"); }, ThrowsMessage<Refusal>(HasSubstr("exists already")));
  DrivenSession second = open();
  second.forward_backward(data_);
  EXPECT_THAT([&] { second.save(scratch_ / "other"); }, ThrowsMessage<Refusal>(HasSubstr("update first")));
  second.resume(scratch_ / "saved");
  for (int count = 0; count < 3; ++count) EXPECT_EQ(step(second), step(first));

  DrivenSession other = open([](Settings& settings) { settings.adam_beta1 = 0.5; });
  EXPECT_THAT([&] { other.resume(scratch_ / "saved"); }, ThrowsMessage<Refusal>(HasSubstr("--adam-beta1 was 0.9")));
}

TEST_F(Driven, AnUpdateThatTheDiskBrokeOffIsNeverSavedOrTrainedOn) {
  DrivenSession plain = open();
  step(plain);
  plain.save(scratch_ / "saved");
  const std::array expected = {step(plain), step(plain)};
  DrivenSession session = open([&](Settings& settings) {
    settings.offload_dir = scratch_ / "spill";
    settings.offload_optim_frac = settings.offload_disk_frac = 1;
  });
  const std::vector<std::function<void()>> calls = {
      [&] { session.forward(data_); }, [&] { session.forward_backward(data_); },
      [&] { session.save(scratch_ / "torn"); }, [&] { session.export_to({scratch_ / "torn"}); },
      [&] { session.resume(scratch_ / "saved"); }};
  step(session);
  for (const auto& broken_off : calls) {
    {
      const FileSizeLimit limit(50'000);
      EXPECT_THAT(broken_off, ThrowsMessage<Error>(HasSubstr("cannot write the spill file")));
    }
    for (const auto& call : std::span(calls).first(4))
      EXPECT_THAT(call, ThrowsMessage<Error>(HasSubstr("half updated")));
    EXPECT_FALSE(std::filesystem::exists(scratch_ / "torn"));
    session.resume(scratch_ / "saved");
    for (const double loss : expected) EXPECT_EQ(step(session), loss);
  }
}

// Each call has five micro-batches, so its last round has empty slots.
TEST_F(Driven, LayerMajorOrderChangesNoBitOfAStepOfSeveralCalls) {
  std::vector<std::vector<float>> results;
  for (const int together : {1, 2, 3}) {
    DrivenSession session = open([&](Settings& settings) {
      settings.batch = 4;
      settings.micro_batch = 1;
      settings.layer_major = together;
      settings.precision = DType::kBf16;
    });
    const std::vector<Datum> data(5, long_);
    for (int call = 0; call < 3; ++call) session.forward_backward(data);
    session.update(1e-2);
    results.push_back(session.session().gradient("model.layers.0.mlp.down_proj.weight"));
    EXPECT_TRUE(results.back() == results.front()) << together;
  }
}

TEST_F(Driven, ItsExportIsTheModelThatItHolds) {
  DrivenSession session = open();
  step(session);
  session.export_to({scratch_ / "out"});
  EXPECT_THROW(session.export_to({scratch_ / "out"}), Refusal);
  DrivenSession again = open([&](Settings& settings) { settings.model = scratch_ / "out"; });
  EXPECT_EQ(again.forward(data_).log_probabilities, session.forward(data_).log_probabilities);
}

TEST_F(Driven, ABadRowIsNamedAndChangesNothing) {
  DrivenSession session = open();
  const std::vector<int32_t> unknown = {1, 1'000'000};
  const std::vector<Datum> data = {long_, {short_.tokens, unknown, short_.weights}};
  EXPECT_THAT([&] { session.forward_backward(data); },
              ThrowsMessage<Refusal>(AllOf(HasSubstr("row 1"), HasSubstr("vocabulary"))));
  const Datum uneven{long_.tokens, short_.targets, long_.weights};
  EXPECT_THAT([&] { session.forward({&uneven, 1}); }, ThrowsMessage<Refusal>(HasSubstr("5 tokens, 2 targets")));
  EXPECT_FALSE(session.session().has_gradients());
}

}  // namespace
}  // namespace spillway::test
