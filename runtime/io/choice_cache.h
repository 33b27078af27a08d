#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace spillway {

// What measurements chose, kept between runs. A choice can always be measured again, so a file that is missing, damaged
// or not writable is no error. With an empty path nothing is kept.
class ChoiceCache {
 public:
  explicit ChoiceCache(std::filesystem::path file);
  ~ChoiceCache();  // Adds the new choices to those that the file has by then.
  ChoiceCache(const ChoiceCache&) = delete;
  ChoiceCache& operator=(const ChoiceCache&) = delete;

  std::string find(const std::string& question) const;  // Empty if the file had no answer.
  void add(const std::string& question, const std::string& answer) { added_[question] = answer; }

 private:
  std::filesystem::path file_;
  std::map<std::string, std::string> stored_;
  std::map<std::string, std::string> added_;
};

}  // namespace spillway
