#pragma once

// Named values that users give as text, whether on a command line, in a TOML file or from Python.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/base/dtype.h"

namespace spillway {

// How a value that was not given is shown.
constexpr const char* kLeftOut = "left out";

// It refers to its target, which must outlive it.
struct Option {
  enum class Kind : uint8_t { kToggle, kValue, kRepeated };

  std::string name;  // As a flag. One without dashes is a positional argument.
  Kind kind = Kind::kValue;
  std::string placeholder;
  std::string help;
  // Throws Refusal for a value that it cannot take. A toggle takes "true" or "false", and a repeated option adds one.
  std::function<void(const std::string& given)> read;
  std::function<std::string()> show;  // Equal values give equal text.
};

namespace option {
namespace detail {

int64_t read_integer(const std::string& text, int64_t least, int64_t most);
double read_number(const std::string& text, double least, double most);
std::string show_number(double number);

template <class T, class Show>
std::string shown(const T& value, const Show& show) {
  return show(value);
}

template <class T, class Show>
std::string shown(const std::optional<T>& value, const Show& show) {
  return value ? show(*value) : kLeftOut;
}

// `take` and `taken` deal in places among the words.
Option one_of(std::string name, std::vector<std::string> words, std::string help, std::function<void(size_t)> take,
              std::function<bool(size_t)> taken);

}  // namespace detail

Option toggle(std::string name, bool& target, std::string help);
Option size(std::string name, std::optional<int64_t>& target, std::string help);
Option dtype(std::string name, std::optional<DType>& target, std::string help);
Option repeated(std::string name, std::string placeholder, std::vector<std::string>& target, std::string help);

template <class Target>
Option text(std::string name, std::string placeholder, Target& target, std::string help) {
  return {std::move(name),
          Option::Kind::kValue,
          std::move(placeholder),
          std::move(help),
          [&target](const std::string& given) { target = given; },
          [&target] { return target.empty() ? kLeftOut : std::string(target); }};
}

template <class Target>
Option integer(std::string name, Target& target, int64_t least, int64_t most, std::string help) {
  return {std::move(name),
          Option::Kind::kValue,
          "N",
          std::move(help),
          [&target, least, most](const std::string& given) { target = detail::read_integer(given, least, most); },
          [&target] { return detail::shown(target, [](auto value) { return std::to_string(value); }); }};
}

template <class Target>
Option number(std::string name, Target& target, double least, double most, std::string help) {
  return {std::move(name),
          Option::Kind::kValue,
          "X",
          std::move(help),
          [&target, least, most](const std::string& given) { target = detail::read_number(given, least, most); },
          [&target] { return detail::shown(target, detail::show_number); }};
}

template <class Choice, class Target>
Option choice(std::string name, Target& target, const std::vector<std::pair<std::string, Choice>>& choices,
              std::string help) {
  std::vector<std::string> words;
  words.reserve(choices.size());
  for (const auto& entry : choices) words.push_back(entry.first);
  return detail::one_of(
      std::move(name), std::move(words), std::move(help),
      [&target, choices](size_t place) { target = choices[place].second; },
      [&target, choices](size_t place) { return target == choices[place].second; });
}

}  // namespace option

// The nearest of `known`, or nothing if none is near.
std::optional<std::string> nearest_word(const std::string& mistyped, std::span<const std::string> known);

// " Did you mean X?" for that word, or nothing.
std::string suggestion(const std::string& mistyped, std::span<const std::string> known);

}  // namespace spillway
