#pragma once

// The one table of settings. Flags, TOML keys, Python's keywords and the rules of a resume all come from it.

#include <map>
#include <string>
#include <vector>

#include "optim/session/settings.h"
#include "runtime/base/option.h"

namespace spillway {

// How far a setting must stay the same. Each level includes those before it.
enum class Constancy : uint8_t {
  kFree,
  kOverRanks,  // The ranks of a job compare it.
  kOverRun,    // A resume refuses another value, unless --allow-change names it.
  kOverEpoch,  // After an allowed change a position in the data means other rows, so the epoch starts again.
};

struct Setting {
  Option option;
  std::string group;
  Constancy constancy = Constancy::kFree;
  bool of_loop = false;  // It belongs to `train`'s loop, and means nothing to a session that a user drives.

  std::string key() const { return option.name.substr(2); }  // Without the dashes.
};

// Its options read into and show `settings`, which must outlive them.
std::vector<Setting> setting_table(Settings& settings);

// The values of the settings that are at least that constant, by key.
std::map<std::string, std::string> shown_settings(Settings settings, Constancy least);

Option device_option(std::optional<DeviceKind>& target);

// For a flag that is not among `known`: " Spillway's name for that is X.", " Did you mean X?" or nothing.
std::string advice_on(const std::string& flag, std::span<const std::string> known);

}  // namespace spillway
