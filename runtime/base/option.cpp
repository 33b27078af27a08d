#include "runtime/base/option.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      diagonal = std::exchange(row[j + 1], std::min({row[j + 1] + 1, row[j] + 1, diagonal + (letter == b[j] ? 0 : 1)}));
    }
  }
  return row.back();
}

template <class T>
std::optional<T> whole_number(std::string text) {
  std::erase(text, '_');  // TOML groups digits with these.
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

}  // namespace

namespace option {

int64_t detail::read_integer(const std::string& text, int64_t least, int64_t most) {
  const std::optional<int64_t> value = whole_number<int64_t>(text);
  if (!value || *value < least || *value > most) refuse("'{}' is not a whole number from {} to {}", text, least, most);
  return *value;
}

double detail::read_number(const std::string& text, double least, double most) {
  const std::optional<double> value = whole_number<double>(text);
  if (!value || !(*value >= least && *value <= most))
    refuse("'{}' is not a number from {:g} to {:g}", text, least, most);
  return *value;
}

std::string detail::show_number(double number) { return fmt::format("{}", number); }

Option detail::one_of(std::string name, std::vector<std::string> words, std::string help,
                      std::function<void(size_t)> take, std::function<bool(size_t)> taken) {
  const std::string all = fmt::format("{}", fmt::join(words, "|"));
  return {std::move(name),
          Option::Kind::kValue,
          all,
          std::move(help),
          [words, all, take = std::move(take)](const std::string& given) {
            const auto found = std::ranges::find(words, given);
            if (found == words.end()) refuse("'{}' is not one of {}", given, all);
            take(found - words.begin());
          },
          [words = std::move(words), taken = std::move(taken)]() -> std::string {
            for (size_t place = 0; place < words.size(); ++place) {
              if (taken(place)) return words[place];
            }
            return kLeftOut;
          }};
}

Option toggle(std::string name, bool& target, std::string help) {
  Option made = choice<bool>(std::move(name), target, {{"true", true}, {"false", false}}, std::move(help));
  made.kind = Option::Kind::kToggle;
  made.placeholder.clear();
  made.show = [&target] { return target ? "on" : "off"; };
  return made;
}

Option size(std::string name, std::optional<int64_t>& target, std::string help) {
  Option made = integer(std::move(name), target, 0, 0, std::move(help));
  made.placeholder = "SIZE";
  made.read = [&target](const std::string& given) { target = parse_bytes(given); };
  return made;
}

Option dtype(std::string name, std::optional<DType>& target, std::string help) {
  return choice<DType>(std::move(name), target,
                       {{"bf16", DType::kBf16}, {"fp16", DType::kFp16}, {"fp32", DType::kFp32}}, std::move(help));
}

Option repeated(std::string name, std::string placeholder, std::vector<std::string>& target, std::string help) {
  return {std::move(name),
          Option::Kind::kRepeated,
          std::move(placeholder),
          std::move(help),
          [&target](const std::string& given) { target.push_back(given); },
          [&target] {
            std::vector<std::string> sorted = target;
            std::ranges::sort(sorted);
            return sorted.empty() ? kLeftOut : fmt::format("{}", fmt::join(sorted, " "));
          }};
}

}  // namespace option

std::optional<std::string> nearest_word(const std::string& mistyped, std::span<const std::string> known) {
  constexpr size_t kLongest = 100;
  if (known.empty() || mistyped.size() > kLongest) return std::nullopt;
  const std::string& nearest =
      *std::ranges::min_element(known, {}, [&](const auto& word) { return edit_distance(mistyped, word); });
  if (edit_distance(mistyped, nearest) > std::max<size_t>(2, mistyped.size() / 3)) return std::nullopt;
  return nearest;
}

std::string suggestion(const std::string& mistyped, std::span<const std::string> known) {
  const std::optional<std::string> nearest = nearest_word(mistyped, known);
  return nearest ? fmt::format(" Did you mean {}?", *nearest) : "";
}

}  // namespace spillway
