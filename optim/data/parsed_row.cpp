#include "optim/data/parsed_row.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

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
    const std::string_view seen = std::string_view(row.text).substr(0, error.byte);
    const size_t end = seen.find_last_not_of(" \t\n") + 1;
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
  if (list.size() != row["input_ids"].size()) {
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

ParsedRow token_row(const json& row, const Place& place) {
  const auto is_id = [](double value) { return value >= 0 && value <= kLargestId; };
  const auto is_label = [&](double value) { return is_id(value) || value == kIgnoredLabel; };
  const auto mask = [&](const char* key) {
    return numbers(
        row, key, "0 or 1", [](double value) { return value == 0 || value == 1; }, place);
  };

  ParsedRow parsed{.has_tokens = true, .ids = numbers(row, "input_ids", "a token id", is_id, place)};
  parsed.labels = has(row, "labels") ? numbers(row, "labels", "a token id or -100", is_label, place) : parsed.ids;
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

}  // namespace

ParsedRow parse_row(const JsonRow& text, const std::string& file) {
  const Place place{file, text.line};
  const json row = parse(text, place);
  if (has(row, "input_ids")) return token_row(row, place);
  if (row.contains("text")) return {};  // A null one is an empty one, which is dropped and counted.
  for (const char* key : {"messages", "conversations", "prompt", "instruction"}) {
    if (has(row, key)) return {};
  }
  std::string keys;
  for (const auto& [key, value] : row.items()) {
    keys += fmt::format("{}{}{}", keys.empty() ? "" : ", ", key, value.is_null() ? " (null)" : "");
  }
  place.reject(
      fmt::format("the row has {}, but needs input_ids, text, messages, conversations, prompt and completion, or "
                  "instruction and output; rename its keys",
                  keys.empty() ? "no keys" : "the keys " + printable(keys, 200)));
}

}  // namespace spillway::data
