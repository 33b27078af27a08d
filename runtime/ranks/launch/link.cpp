#include "runtime/ranks/launch/link.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "runtime/base/error.h"

namespace spillway {
namespace {

constexpr size_t kLongestReport = 65536;
constexpr std::array kOutputs = {STDOUT_FILENO, STDERR_FILENO};
using Numbers = std::array<int, 3>;

Link make_socket() { return Link(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)); }

sockaddr_un address_of(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return address;
}

// One byte, with room for two file descriptors beside it.
struct Parcel {
  char byte = 0;
  iovec content{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(kOutputs))> control{};
  msghdr header{.msg_iov = &content, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

}  // namespace

Link::~Link() {
  if (descriptor_ >= 0) close(descriptor_);
}

Link Link::listen(const std::string& path) {
  Link link = make_socket();
  const sockaddr_un address = address_of(path);
  if (bind(link.descriptor_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      ::listen(link.descriptor_, SOMAXCONN) != 0) {
    refuse("cannot make the socket {}: {}; set TMPDIR to a local folder", path, std::generic_category().message(errno));
  }
  return link;
}

Link Link::connect(const std::string& path) {
  Link link = make_socket();
  const sockaddr_un address = address_of(path);
  if (::connect(link.descriptor_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) return Link();
  return link;
}

Link Link::accept() const { return Link(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC)); }

bool Link::send(const RankReport& report) const {
  const Numbers numbers = {report.rank, report.process, report.status};
  std::string packet(reinterpret_cast<const char*>(numbers.data()), sizeof(numbers));
  packet += report.reason.substr(0, kLongestReport - sizeof(numbers));
  return ::send(descriptor_, packet.data(), packet.size(), MSG_NOSIGNAL) > 0;
}

std::optional<RankReport> Link::receive() const {
  std::string packet(kLongestReport, '\0');
  const ssize_t bytes = TEMP_FAILURE_RETRY(recv(descriptor_, packet.data(), packet.size(), 0));
  Numbers numbers{};
  if (bytes < static_cast<ssize_t>(sizeof(numbers))) return std::nullopt;
  std::memcpy(numbers.data(), packet.data(), sizeof(numbers));
  return RankReport{numbers[0], numbers[1], numbers[2], packet.substr(sizeof(numbers), bytes - sizeof(numbers))};
}

void Link::send_output() const {
  Parcel parcel;
  cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
  rights->cmsg_len = CMSG_LEN(sizeof(kOutputs));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), kOutputs.data(), sizeof(kOutputs));
  sendmsg(descriptor_, &parcel.header, MSG_NOSIGNAL);
}

bool Link::receive_output() const {
  Parcel parcel;
  if (TEMP_FAILURE_RETRY(recvmsg(descriptor_, &parcel.header, 0)) != 1) return false;
  const cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
  if (rights == nullptr || rights->cmsg_len != CMSG_LEN(sizeof(kOutputs))) return false;
  std::array<int, kOutputs.size()> received{};
  std::memcpy(received.data(), CMSG_DATA(rights), sizeof(received));
  for (size_t i = 0; i < received.size(); ++i) {
    dup2(received[i], kOutputs[i]);
    close(received[i]);
  }
  return true;
}

}  // namespace spillway
