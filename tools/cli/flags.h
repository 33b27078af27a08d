#pragma once

#include <memory>
#include <span>
#include <string>

#include "optim/session/settings.h"
#include "runtime/base/error.h"
#include "runtime/base/option.h"

namespace spillway {

// The flags of one command. Each also works as a key in the TOML file that --config names. CLI11 is slow to compile, so
// it stays behind this class.
class Flags {
 public:
  Flags(const std::string& command, const std::string& description);
  ~Flags();

  // Later flags are listed under this heading.
  void group(const std::string& heading);

  void add(const Option& option);
  void add(Settings& settings);  // All that train, plan, tune and trace share.

  // False if it only printed the help. Refuses what it does not know, with the nearest flag that it does.
  bool parse(std::span<const std::string> arguments);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace spillway
