#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/base/error.h"

namespace spillway {

// The flags of one command. Each also works as a key in the TOML file that --config names. CLI11 is slow to compile, so
// it stays behind this class.
class Flags {
 public:
  using Reader = std::function<void(const std::string& value)>;  // Throws Refusal for a value it cannot take.

  Flags(const std::string& command, const std::string& description);
  ~Flags();

  // Later flags are listed under this heading.
  void group(const std::string& heading);

  void toggle(const std::string& name, bool& target, const std::string& help);
  // A name without dashes is a positional argument.
  void value(const std::string& name, const std::string& placeholder, const std::string& help, Reader read);
  void repeated(const std::string& name, const std::string& placeholder, const std::string& help,
                std::vector<std::string>& target);

  template <class Target>
  void text(const std::string& name, const std::string& placeholder, Target& target, const std::string& help) {
    value(name, placeholder, help, [&target](const std::string& given) { target = given; });
  }

  template <class Target>
  void integer(const std::string& name, Target& target, int64_t least, int64_t most, const std::string& help) {
    value(name, "N", help,
          [&target, least, most](const std::string& given) { target = read_integer(given, least, most); });
  }

  template <class Target>
  void number(const std::string& name, Target& target, double least, double most, const std::string& help) {
    value(name, "X", help,
          [&target, least, most](const std::string& given) { target = read_number(given, least, most); });
  }

  void size(const std::string& name, std::optional<int64_t>& target, const std::string& help);

  template <class Choice, class Target>
  void choice(const std::string& name, Target& target, const std::vector<std::pair<std::string, Choice>>& choices,
              const std::string& help) {
    std::string names;
    for (const auto& entry : choices) names += (names.empty() ? "" : "|") + entry.first;
    value(name, names, help, [&target, choices, names](const std::string& given) {
      for (const auto& [word, meaning] : choices) {
        if (word != given) continue;
        target = meaning;
        return;
      }
      refuse("'{}' is not one of {}", given, names);
    });
  }

  // False if it only printed the help. Refuses what it does not know, with the nearest flag that it does.
  bool parse(std::span<const std::string> arguments);

 private:
  static int64_t read_integer(const std::string& text, int64_t least, int64_t most);
  static double read_number(const std::string& text, double least, double most);

  struct State;
  std::unique_ptr<State> state_;
};

// " Did you mean X?" for the nearest of `known`, or nothing if none is near.
std::string suggestion(const std::string& mistyped, std::span<const std::string> known);

}  // namespace spillway
