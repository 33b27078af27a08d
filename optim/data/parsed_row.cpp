#include "optim/data/parsed_row.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "optim/data/token_file.h"
#include "runtime/base/error.h"
#include "runtime/base/printable.h"
#include "runtime/base/row.h"

namespace spillway::data {
namespace {

using nlohmann::json;

constexpr double kLargestId = std::numeric_limits<int32_t>::max();

struct Place {
  const std::string& file;
  int64_t line;

  [[noreturn]] void reject(const std::string& why) const { refuse("{}:{}: {}", file, line, why); }
};

// The parser's explanation, less its own position (within the row) and its echo of a token that may be huge.
std::string explanation(std::string_view what) {
  const size_t dash = what.find(" - ");
  what.remove_prefix(dash == what.npos ? what.find("] ") + 2 : dash + 3);
  return printable(what.substr(0, what.find("; last read")), 160);
}

json parse(const JsonRow& row, const Place& place) {
  try {
    return json::parse(row.text);
  } catch (const json::parse_error& error) {
    if (std::string_view(error.what()).find("ill-formed UTF-8") != std::string_view::npos) {
      place.reject(
          "the row is not UTF-8 text; save the file as UTF-8, for example with iconv -f WINDOWS-1252 -t UTF-8");
    }
    const std::string_view seen = std::string_view(row.text).substr(0, error.byte);
    const size_t end = seen.find_last_not_of(" \t\r\n") + 1;
    const int64_t line = place.line + std::count(seen.begin(), seen.begin() + end, '\n');
    size_t begin = end - std::min<size_t>(end, 30);
    while (begin > 0 && (seen[begin] & 0xc0) == 0x80) --begin;
    place.reject(fmt::format("the row is not valid JSON at `{}`{}: {}; mend or remove it",
                             printable(seen.substr(begin, end - begin)),
                             line == place.line ? "" : fmt::format(" on line {}", line), explanation(error.what())));
  } catch (const json::exception& error) {
    place.reject(fmt::format("the row is not valid JSON: {}; mend or remove it", explanation(error.what())));
  }
}

// Tables exported to JSON give null for a column that a row lacks.
bool has(const json& row, const char* key) { return row.contains(key) && !row[key].is_null(); }

template <class Allowed>
std::vector<int32_t> numbers(const json& row, const char* key, const char* expected, Allowed allowed,
                             const Place& place) {
  const json& list = row[key];
  if (!list.is_array()) {
    place.reject(fmt::format("{} is {}, but must be a list of numbers", key, printable(list.dump(), 40)));
  }
  if (has(row, "input_ids") && list.size() != row["input_ids"].size()) {
    place.reject(fmt::format("{} has {} entries and input_ids has {}; they must line up one to one", key, list.size(),
                             row["input_ids"].size()));
  }
  std::vector<int32_t> result;
  result.reserve(list.size());
  for (const json& entry : list) {
    const double value = entry.is_number() ? entry.get<double>() : NAN;
    if (value != std::floor(value) || !allowed(value)) {
      place.reject(
          fmt::format("{}[{}] is {}, but must be {}", key, result.size(), printable(entry.dump(), 40), expected));
    }
    result.push_back(static_cast<int32_t>(value));
  }
  return result;
}

bool is_id(double value) { return value >= 0 && value <= kLargestId; }

// Rows that were tokenized in a table often keep its other columns.
bool is_called_bad(const json& row) {
  const auto is = [&](const char* key, const json& value) { return has(row, key) && row[key] == value; };
  const auto is_off = [&](const char* key) { return is(key, false) || is(key, 0); };
  return is("label", false) || is("kto_tag", false) || is("loss", false) || is_off("train") || is_off("weight");
}

void refuse_media(const json& row, const Place& place) {
  for (const char* key : {"image", "images", "pixel_values", "video", "videos", "audio", "audios"}) {
    if (!has(row, key)) continue;
    const json& value = row[key];
    if (value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty()) continue;
    place.reject(
        fmt::format("the row has `{}` attached, which the model cannot see; remove such rows, or the key if the "
                    "text does not depend on it",
                    key));
  }
}

IdRow token_row(const json& row, const Place& place) {
  const auto is_label = [](double value) { return is_id(value) || value == kIgnoredLabel; };
  const auto mask = [&](const char* key) {
    return numbers(
        row, key, "0 or 1", [](double value) { return value == 0 || value == 1; }, place);
  };

  IdRow parsed{.ids = numbers(row, "input_ids", "a token id", is_id, place)};
  parsed.labels = has(row, "labels") ? numbers(row, "labels", "a token id or -100", is_label, place) : parsed.ids;
  if (is_called_bad(row)) std::ranges::fill(parsed.labels, kIgnoredLabel);
  for (const char* key : {"completion_mask", "assistant_masks"}) {
    if (!has(row, key)) continue;
    const std::vector<int32_t> is_target = mask(key);
    for (size_t i = 0; i < is_target.size(); ++i) {
      if (!is_target[i]) parsed.labels[i] = kIgnoredLabel;
    }
  }
  if (has(row, "token_type_ids")) {
    numbers(
        row, "token_type_ids", "0, the only type that is trained; remove the key to train the row as one segment",
        [](double value) { return value == 0; }, place);
  }
  if (has(row, "attention_mask")) {  // Rows need no padding here, and it must not be trained on.
    const std::vector<int32_t> is_real = mask("attention_mask");
    size_t kept = 0;
    for (size_t i = 0; i < is_real.size(); ++i) {
      parsed.ids[kept] = parsed.ids[i];
      parsed.labels[kept] = parsed.labels[i];
      kept += is_real[i];
    }
    parsed.ids.resize(kept);
    parsed.labels.resize(kept);
  }
  return parsed;
}

std::vector<IdRow> token_pair(json row, const Place& place) {
  row.erase("input_ids");
  std::vector<int32_t> prompt;
  if (has(row, "prompt_ids")) prompt = numbers(row, "prompt_ids", "a token id", is_id, place);
  const auto side = [&](const char* key, uint16_t flags) {
    IdRow whole{prompt, std::vector<int32_t>(prompt.size(), kIgnoredLabel), flags};
    for (const int32_t id : numbers(row, key, "a token id", is_id, place)) {
      whole.ids.push_back(id);
      whole.labels.push_back(id);
    }
    return whole;
  };
  return {side("chosen_ids", TokenRecord::kChosen), side("rejected_ids", TokenRecord::kRejected)};
}

std::string keys_of(const json& row) {
  std::string keys;
  for (const auto& [key, value] : row.items()) {
    keys += fmt::format("{}{}{}", keys.empty() ? "" : ", ", key, value.is_null() ? " (null)" : "");
  }
  return keys.empty() ? "no keys" : "the keys " + printable(keys, 200);
}

}  // namespace

std::vector<IdRow> parse_row(const JsonRow& text, const std::string& file, bool is_pair) {
  const Place place{file, text.line};
  json row = parse(text, place);
  const bool has_id_pair = has(row, "chosen_ids") && has(row, "rejected_ids");
  const bool has_text_pair = has(row, "chosen") && has(row, "rejected");
  if (has(row, "input_ids") || has_id_pair) refuse_media(row, place);
  if (is_pair) {
    if (has_id_pair) return token_pair(std::move(row), place);
    if (has_text_pair) return {};
    place.reject(
        fmt::format("the row has {}, but --loss dpo needs chosen and rejected, or chosen_ids and rejected_ids; rename "
                    "its keys, or leave --loss dpo out to train on single answers",
                    keys_of(row)));
  }
  if (has(row, "input_ids")) return {token_row(row, place)};
  if (row.contains("text")) return {};  // A null one is an empty one, which is dropped and counted.
  for (const char* key : {"messages", "conversations", "prompt", "instruction"}) {
    if (has(row, key)) return {};
  }
  if (has_id_pair || has_text_pair) {
    place.reject("the row has a chosen and a rejected answer; train on such pairs with --loss dpo");
  }
  place.reject(
      fmt::format("the row has {}, but needs input_ids, text, messages, conversations, prompt and completion, or "
                  "instruction and output; rename its keys",
                  keys_of(row)));
}

}  // namespace spillway::data
