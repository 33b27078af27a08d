#pragma once

#include <array>

namespace spillway::test {

// The folders of tests/fixtures/models that make_recent_fixtures.py writes.
constexpr std::array kRecentModels = {
    "recent/qwen3_5", "recent/qwen3_5_moe", "recent/gemma3",        "recent/gemma4_moe", "recent/gemma4_e",
    "recent/gpt_oss", "recent/ministral3",  "recent/phi3",          "recent/olmo3",      "recent/smollm3",
    "recent/granite", "recent/granite4",    "recent/gemma4_unified"};

}  // namespace spillway::test
