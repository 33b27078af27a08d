#pragma once

// Writes that are whole or absent, whenever the process or the machine stops.

#include <filesystem>
#include <string_view>

#include "runtime/io/file.h"

namespace spillway {

// Durably gives the file this content. A reader sees the old content or the new.
void replace_file(const std::filesystem::path& path, std::string_view text);

// An empty folder beside `target` that `commit` puts in its place. Without a commit it is removed and the target is as
// it was. What a killed process left is cleared by the next StagedFolder of that target; a living one is refused.
class StagedFolder {
 public:
  explicit StagedFolder(const std::filesystem::path& target);
  ~StagedFolder();
  StagedFolder(const StagedFolder&) = delete;
  StagedFolder& operator=(const StagedFolder&) = delete;

  const std::filesystem::path& path() const { return staging_.path(); }

  // Whoever wrote the files has synced them. All that the target held before is deleted.
  void commit();

 private:
  std::filesystem::path target_;
  File staging_;
  bool committed_ = false;
};

}  // namespace spillway
