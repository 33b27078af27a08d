#pragma once

// Writes that are whole or absent, whenever the process or the machine stops.

#include <filesystem>
#include <optional>
#include <string_view>

#include "runtime/io/file.h"
#include "runtime/io/lock_file.h"

namespace spillway {

// A new file beside `target` that `commit` puts in its place. Without a commit it is removed and the target is as it
// was.
class StagedFile {
 public:
  enum class Readers : uint8_t { kByUmask, kOwner };

  explicit StagedFile(const std::filesystem::path& target, Readers readers = Readers::kByUmask);
  ~StagedFile();
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;

  File& file() { return file_; }

  // Durable once it returns.
  void commit();

 private:
  std::filesystem::path target_;
  std::filesystem::path staging_;
  File file_;
  bool committed_ = false;
};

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

  const std::filesystem::path& path() const { return staging_; }

  // Whoever wrote the files has synced them. All that the target held before is deleted.
  void commit();

 private:
  std::filesystem::path target_;
  std::filesystem::path staging_;
  std::optional<LockFile> lock_;  // Until the commit.
  bool committed_ = false;
};

}  // namespace spillway
