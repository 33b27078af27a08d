#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace spillway {

// A library that only some runs need, and that is therefore loaded when they do. It stays loaded, since such libraries
// leave threads and exit handlers behind.
class SharedLibrary {
 public:
  enum class Symbols : bool { kPrivate, kForItsPlugins };

  // Takes the first of `candidates` that loads: paths, or a file name for the system's loader to find. Refuses with
  // `remedy` if none does.
  SharedLibrary(std::span<const std::filesystem::path> candidates, const std::string& remedy,
                Symbols symbols = Symbols::kPrivate);

  static bool is_loaded(const std::string& name);

  std::filesystem::path folder() const;

  template <class T>
  T* find(const char* name) const {
    return reinterpret_cast<T*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  void* handle_ = nullptr;
  std::string remedy_;
};

}  // namespace spillway
