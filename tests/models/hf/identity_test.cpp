#include "models/hf/identity.h"

#include <gmock/gmock.h>

#include "models/hf/model_files.h"
#include "tests/support/files.h"

namespace spillway::test {
namespace {

// Checkpoints and adapters name their model by this, and it depends on the order in which a family declares its
// tensors.
TEST(Identity, EachFamilyKeepsItsFingerprint) {
  const std::map<std::string, std::string> released = {{"llama", "a6971d5abe183121"},
                                                       {"mistral", "062e73535cfb01c6"},
                                                       {"mixtral", "f98ca0f0ce5d2b46"},
                                                       {"qwen2", "eefcc0fc5c5787e5"},
                                                       {"qwen3", "548c55859b2568c1"},
                                                       {"qwen3_moe", "ab60cb9bd6d9dfbe"},
                                                       {"gpt2", "63d480ece2fad42b"},
                                                       {"bert", "0d1ad3442d80618a"},
                                                       {"recent/gemma3", "5affb04fbbf0d81c"},
                                                       {"recent/gemma4_e", "2e13ef573dc6d738"},
                                                       {"recent/gemma4_moe", "2e0b62d9a0e3cd89"},
                                                       {"recent/gemma4_unified", "b19c2403838a8e42"},
                                                       {"recent/gpt_oss", "a0875b93b305cd39"},
                                                       {"recent/granite", "dbccb955815b63e4"},
                                                       {"recent/granite4", "c94c302382805a08"},
                                                       {"recent/ministral3", "dbccb955815b63e4"},
                                                       {"recent/olmo3", "230614ff8132ab5e"},
                                                       {"recent/phi3", "675f69e71b4f47e5"},
                                                       {"recent/qwen3_5", "a1cac0e7d6e5bd91"},
                                                       {"recent/qwen3_5_moe", "e0ae527870c2d755"},
                                                       {"recent/smollm3", "93452a6411727f33"}};
  for (const auto& [name, fingerprint] : released) {
    const std::filesystem::path folder = fixture("models/" + name);
    const Json config = read_config_file(folder);
    const WeightFiles weights(folder, config, {});
    EXPECT_THAT(identify(config, &weights, DType::kFp32).at(kTensorsIdentity), testing::EndsWith(fingerprint)) << name;
  }
}

}  // namespace
}  // namespace spillway::test
