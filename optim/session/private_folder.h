#pragma once

#include <filesystem>

#include "models/hf/model_files.h"

namespace spillway {

// A model's files in a temporary folder that only this user can read, for helpers that need them on a disk. It is
// removed with this object; one that a killed process left is removed when the next is made.
class PrivateFolder {
 public:
  explicit PrivateFolder(const ModelFiles& files);
  ~PrivateFolder();
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;

  const std::filesystem::path& path() const { return folder_.path(); }

 private:
  PrivateFolder();

  File folder_;  // Locked, which also keeps the system's cleaner away.
};

}  // namespace spillway
