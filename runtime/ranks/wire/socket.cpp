#include "runtime/ranks/wire/socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/base/units.h"

namespace spillway {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

std::string last_cause() { return std::generic_category().message(errno); }

sockaddr_un address_of(const std::filesystem::path& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.native().size() >= sizeof(address.sun_path)) {
    refuse("the path {} is too long for a socket; set TMPDIR to a shorter one", path.string());
  }
  path.native().copy(address.sun_path, path.native().size());
  return address;
}

}  // namespace

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) fail("cannot make a socket between ranks: {}; raise `ulimit -n`", last_cause());
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::listen(const std::filesystem::path& path) {
  Socket made(socket(AF_UNIX, SOCK_STREAM | kFlags, 0));
  const sockaddr_un address = address_of(path);
  if (bind(made.descriptor_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      ::listen(made.descriptor_, SOMAXCONN) != 0) {
    refuse("cannot make the socket {}: {}; set TMPDIR to a local folder", path.string(), last_cause());
  }
  return made;
}

std::optional<Socket> Socket::connect(const std::filesystem::path& path) {
  Socket made(socket(AF_UNIX, SOCK_STREAM | kFlags, 0));
  constexpr int kBufferBytes = 4 * kMiB;  // The system may grant less.
  setsockopt(made.descriptor_, SOL_SOCKET, SO_SNDBUF, &kBufferBytes, sizeof(kBufferBytes));
  const sockaddr_un address = address_of(path);
  if (::connect(made.descriptor_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) return {};
  return made;
}

std::optional<Socket> Socket::accept() const {
  const int accepted = accept4(descriptor_, nullptr, nullptr, kFlags);
  if (accepted < 0 && errno != EMFILE && errno != ENFILE) return {};
  return Socket(accepted);
}

int64_t Socket::send(std::span<const std::byte> bytes) const {
  return std::max<int64_t>(::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL), 0);
}

int64_t Socket::receive(std::span<std::byte> bytes) const {
  return std::max<int64_t>(recv(descriptor_, bytes.data(), bytes.size(), 0), 0);
}

}  // namespace spillway
