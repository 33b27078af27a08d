#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <utility>

namespace spillway {

// A Unix stream socket on which no call waits.
class Socket {
 public:
  static Socket listen(const std::filesystem::path& path);
  static std::optional<Socket> connect(const std::filesystem::path& path);  // Empty if nobody listens there.

  ~Socket();
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }

  std::optional<Socket> accept() const;

  // Both return how many bytes have moved, which is none if the other end is gone.
  int64_t send(std::span<const std::byte> bytes) const;
  int64_t receive(std::span<std::byte> bytes) const;

 private:
  explicit Socket(int descriptor);

  int descriptor_;
};

}  // namespace spillway
