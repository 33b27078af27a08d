#include "runtime/io/replace.h"

#include <fcntl.h>

#include <cstdio>
#include <random>
#include <system_error>

#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// Follows links, so that what is replaced is the thing linked to, on its own disk.
fs::path resolve(const fs::path& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path), error);
  if (error) refuse("cannot write {}: {}", path.string(), error.message());
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

fs::path beside(const fs::path& target, std::string_view role) {
  return target.parent_path() / fmt::format(".{}.spillway-{}", target.filename().string(), role);
}

void move(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) fail("cannot rename {} to {}: {}", from.string(), to.string(), error.message());
}

void discard(const fs::path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

File create_new(const fs::path& staging, const fs::path& target, StagedFile::Readers readers) {
  const mode_t mode = readers == StagedFile::Readers::kOwner ? 0600 : 0666;
  const int descriptor = open(staging.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor < 0) refuse("cannot write {}: {}", target.string(), last_error());
  return {descriptor, target};
}

void create_folder(const fs::path& folder, const fs::path& target) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse("cannot write in {}: {}", target.parent_path().string(), error.message());
}

LockFile claim_staging(const fs::path& target) {
  std::error_code error;
  if (fs::exists(target, error) && !fs::is_directory(target, error)) {
    refuse("{} is a file; name a folder instead", target.string());
  }
  create_folder(target.parent_path(), target);
  std::optional<LockFile> lock = LockFile::try_take(beside(target, "lock"));
  if (!lock) refuse("another process is writing {}; wait for it, or write elsewhere", target.string());
  return std::move(*lock);
}

}  // namespace

StagedFile::StagedFile(const fs::path& target, Readers readers)
    : target_(resolve(target)),
      staging_(beside(target_, fmt::format("{:08x}", std::random_device()()))),
      file_(create_new(staging_, target_, readers)) {}

StagedFile::~StagedFile() {
  if (!committed_) discard(staging_);
}

void StagedFile::commit() {
  file_.sync();
  move(staging_, target_);
  committed_ = true;
  File::open_folder(target_.parent_path()).sync();
}

void replace_file(const fs::path& path, std::string_view text) {
  StagedFile staged(path);
  staged.file().write(0, text);
  staged.commit();
}

StagedFolder::StagedFolder(const fs::path& target)
    : target_(resolve(target)), staging_(beside(target_, "partial")), lock_(claim_staging(target_)) {
  create_folder(staging_, target_);
  for (const fs::directory_entry& stale : fs::directory_iterator(path())) fs::remove_all(stale);
  const fs::path previous = beside(target_, "previous");
  if (fs::exists(previous) && !fs::exists(target_)) move(previous, target_);
  discard(previous);
}

StagedFolder::~StagedFolder() {
  if (!committed_) discard(path());
}

void StagedFolder::commit() {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path())) {
    if (!entry.is_symlink() && entry.is_directory()) File::open_folder(entry).sync();
  }
  File::open_folder(staging_).sync();

  const fs::path previous = beside(target_, "previous");
  if (!fs::exists(target_)) {
    move(path(), target_);
  } else if (renameat2(AT_FDCWD, path().c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) == 0) {
    move(path(), previous);  // Frees the staging name before the slow removal.
  } else {
    // NFS and others cannot exchange. If the process stops between these two, the constructor undoes the first.
    move(target_, previous);
    try {
      move(path(), target_);
    } catch (const Error&) {
      move(previous, target_);
      throw;
    }
  }
  committed_ = true;
  File::open_folder(target_.parent_path()).sync();
  discard(previous);
  lock_.reset();
}

}  // namespace spillway
