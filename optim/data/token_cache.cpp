#include "optim/data/token_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <vector>

#include "runtime/host/cache_folder.h"
#include "runtime/io/replace.h"

namespace spillway::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDefaultLimit = 20 * kGiB;
constexpr int64_t kLeastFileBytes = 4 * kKiB;  // What a small file takes of the disk.

int64_t size_limit() {
  const char* given = std::getenv("SPILLWAY_CACHE_LIMIT");
  try {
    return given == nullptr || *given == '\0' ? kDefaultLimit : parse_bytes(given);
  } catch (const Refusal& refusal) {
    refuse("SPILLWAY_CACHE_LIMIT: {}", refusal.what());
  }
}

bool is_ours(const fs::path& path) {
  struct stat status = {};
  return stat(path.c_str(), &status) == 0 && status.st_uid == geteuid();
}

// Tokens are the user's text, and whoever can write them chooses what is trained. Empty if there is no such folder.
fs::path private_folder() {
  if (cache_folder().empty()) return {};
  std::error_code ignored;
  fs::create_directories(cache_folder(), ignored);
  // Several users may have been given one cache.
  for (const std::string& name : {std::string("tokens"), fmt::format("tokens-{}", geteuid())}) {
    const fs::path folder = cache_folder() / name;
    mkdir(folder.c_str(), S_IRWXU);
    if (!fs::is_directory(folder, ignored) || !is_ours(folder)) continue;
    if (chmod(folder.c_str(), S_IRWXU) == 0 && access(folder.c_str(), W_OK) == 0) return folder;
  }
  return {};
}

TokenFile hold(const File& entry, const std::string& name) {
  if (entry.size() > kSmallTokenFile) return {entry, name};
  File copy = File::in_memory();
  copy.copy_from(entry);
  return {copy, name};
}

std::optional<TokenFile> read_entry(const fs::path& path, const std::string& name) {
  if (!is_ours(path)) return std::nullopt;
  try {
    const File entry = File::open(path);
    entry.lock_shared();
    futimens(entry.descriptor(), nullptr);  // Its time is that of its last use.
    return hold(entry, name);
  } catch (const Refusal&) {
    return std::nullopt;
  }
}

// Entries, locks, and what killed processes left, all of whose names start with the hex digits of a key.
bool is_of_cache(const std::string& name) {
  return name.find_first_not_of("0123456789abcdef", name.starts_with('.') ? 1 : 0) == 16u + name.starts_with('.');
}

void trim(const fs::path& folder, const fs::path& newest, int64_t limit) {
  struct Item {
    fs::file_time_type used;
    fs::path path;
    int64_t bytes;
  };
  std::vector<Item> items;
  int64_t total = 0;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const auto bytes = std::max(kLeastFileBytes, static_cast<int64_t>(entry.file_size(error)));
    if (error || !is_of_cache(entry.path().filename())) continue;
    total += bytes;
    if (entry.path() != newest) items.push_back({entry.last_write_time(error), entry.path(), bytes});
  }
  std::ranges::sort(items, {}, &Item::used);
  for (const Item& item : items) {
    if (total <= limit) break;
    // On NFS, removing a file that another client has mapped would end that run.
    File file(open(item.path.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC), item.path);
    if (file.descriptor() >= 0 && file.try_lock() && fs::remove(item.path, error)) total -= item.bytes;
  }
}

TokenFile make_entry(const fs::path& entry, const std::string& name, const std::function<void(File&)>& write,
                     const Notify& notify) {
  const fs::path lock_path = fs::path(entry).replace_extension(".lock");
  std::optional<LockFile> lock = LockFile::try_take(lock_path);
  if (!lock) {
    if (notify) notify("waiting for another process that is reading the same data");
    lock.emplace(LockFile::take(lock_path));
  }
  if (std::optional<TokenFile> cached = read_entry(entry, name)) return *cached;
  std::error_code ignored;
  if (fs::remove(entry, ignored) && notify) {
    notify(fmt::format("warning: {} is damaged, and is made again", entry.string()));
  }
  StagedFile staged(entry, StagedFile::Readers::kOwner);
  staged.file().lock_shared();
  write(staged.file());
  TokenFile tokens = hold(staged.file(), name);
  staged.commit();
  return tokens;
}

}  // namespace

TokenFile through_cache(const std::string& key, const std::string& name, const std::function<void(File&)>& write,
                        const Notify& notify) {
  const int64_t limit = size_limit();
  const fs::path folder = private_folder();
  if (folder.empty()) {
    if (notify) {
      notify(
          fmt::format("warning: the cache '{}' cannot be written, so the tokens will not be kept; set "
                      "SPILLWAY_CACHE to a writable folder",
                      cache_folder().string()));
    }
    File file = File::temporary();
    write(file);
    return {file, name};
  }
  const fs::path entry = folder / (key + ".tokens");
  const std::optional<TokenFile> cached = read_entry(entry, name);
  TokenFile tokens = cached ? *cached : make_entry(entry, name, write, notify);
  trim(folder, entry, limit);
  return tokens;
}

}  // namespace spillway::data
