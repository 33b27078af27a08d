#pragma once

#include <sys/types.h>

#include <filesystem>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "optim/data/data_options.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace spillway::data {

struct PythonModule {
  std::string_view name;
  std::string_view source;
};

// The files of optim/data/python/spillway_python, which the build embeds.
std::span<const PythonModule> python_modules();

// For a process that is a Python itself, whose own interpreter then serves.
void prefer_python(const std::filesystem::path& interpreter);

// $SPILLWAY_PYTHON, else that one, else ../venv/bin/python or python3 seen from the program's folder, else python3 for
// PATH to find.
std::filesystem::path find_python(const std::filesystem::path& program_folder);

// The interpreter and its packages' versions. Refuses, with the remedy, if something is missing.
std::string describe_python();

// A Python process that runs Hugging Face's packages, and answers one request at a time. It ends with this object, or
// with the program. optim/data/python/spillway_python/serve.py describes the requests.
class Python {
 public:
  // Of the options it needs the model, the template and its date, and those only to tokenize.
  Python(const DataOptions& options, Notify notify);
  ~Python();
  Python(const Python&) = delete;
  Python& operator=(const Python&) = delete;

  // No field may hold a NUL.
  void send(std::string_view request, std::initializer_list<std::string_view> fields);

  // Passes on the notes that come before the answer, and throws what the process refused.
  std::string receive();

 private:
  void write(std::string_view bytes);
  std::string read(size_t bytes);
  [[noreturn]] void report_exit();

  Notify notify_;
  std::string interpreter_;
  File output_;  // All that it prints, kept to explain a crash.
  std::optional<File> socket_;
  pid_t process_ = 0;
  bool has_sources_ = false;
};

}  // namespace spillway::data
