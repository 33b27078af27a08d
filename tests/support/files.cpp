#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "runtime/base/error.h"

namespace spillway::test {
namespace {

// A variable of the same name overrides a compiled-in path, so that the test programs can run on another machine.
std::filesystem::path path_from(const char* variable, const char* compiled) {
  const char* value = std::getenv(variable);
  return std::filesystem::absolute(value != nullptr && *value != '\0' ? value : compiled);
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string pattern = (std::filesystem::temp_directory_path() / "spillway-test-XXXXXX").string();
  if (mkdtemp(pattern.data()) == nullptr) fail("cannot make {}", pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path fixture(std::string_view name) {
  return path_from("SPILLWAY_FIXTURES", SPILLWAY_FIXTURES) / name;
}

std::filesystem::path program_path() { return path_from("SPILLWAY_PROGRAM", SPILLWAY_PROGRAM); }

std::string read_file(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  if (!in) fail("cannot read {}", path.string());
  std::ostringstream content;
  content << in.rdbuf();
  return content.str();
}

void write_file(const std::filesystem::path& path, std::string_view content) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream out(path, std::ios::binary);
  if (!(out << content)) fail("cannot write {}", path.string());
}

}  // namespace spillway::test
