#include "optim/session/private_folder.h"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdlib>

#include "runtime/base/error.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

// With the host and the process, since a lock on a folder does not cross the clients of a shared disk.
std::string prefix_here() {
  utsname system{};
  uname(&system);
  return fmt::format("spillway-model-{}-", static_cast<const char*>(system.nodename));
}

bool is_abandoned(const fs::path& folder, const std::string& prefix) try {
  const std::string name = folder.filename();
  if (!name.starts_with(prefix)) return false;
  pid_t process = 0;
  std::from_chars(name.data() + prefix.size(), name.data() + name.size(), process);
  struct stat status = {};
  return process > 0 && lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
         kill(process, 0) != 0 && File::open_folder(folder).try_lock();
} catch (const Error&) {
  return false;  // Another process has just removed it.
}

fs::path make_folder() {
  std::error_code error;
  const fs::path temporary = fs::temp_directory_path(error);
  const std::string prefix = prefix_here();
  std::string name = temporary / fmt::format("{}{}-XXXXXX", prefix, getpid());
  if (error || mkdtemp(name.data()) == nullptr) {
    refuse("cannot make a temporary folder for the model's tokenizer; set TMPDIR to a folder that can be written");
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(temporary, error)) {
    if (is_abandoned(entry, prefix)) fs::remove_all(entry, error);
  }
  return name;
}

}  // namespace

PrivateFolder::PrivateFolder() : folder_(File::open_folder(make_folder())) { folder_.try_lock(); }

// Byte for byte, since token files know their tokenizer by its hash.
PrivateFolder::PrivateFolder(const ModelFiles& files) : PrivateFolder() {
  for (const std::string& name : files.names()) {
    fs::create_directories((path() / name).parent_path());
    File::create(path() / name).write(0, std::as_bytes(std::span(files.text(name))));
  }
}

PrivateFolder::~PrivateFolder() {
  std::error_code ignored;
  fs::remove_all(path(), ignored);
}

}  // namespace spillway
