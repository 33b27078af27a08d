#include "tests/optim/data/support.h"

#include <fmt/format.h>

#include <cstdlib>
#include <sstream>

#include "optim/data/preview.h"
#include "optim/data/python.h"

namespace spillway::test {
namespace {

void set_variable(const char* name, const char* value) { value ? setenv(name, value, 1) : unsetenv(name); }

std::vector<Ids> column(const Dataset& dataset, std::span<const int32_t> Row::*member) {
  std::vector<Ids> rows;
  for (int64_t i = 0; i < dataset.stats().rows; ++i) {
    const std::span<const int32_t> values = dataset.row(i).*member;
    rows.emplace_back(values.begin(), values.end());
  }
  return rows;
}

}  // namespace

ScopedVariable::ScopedVariable(const char* name, const char* value) : name_(name) {
  if (const char* before = std::getenv(name)) before_ = before;
  set_variable(name, value);
}

ScopedVariable::~ScopedVariable() { set_variable(name_, before_ ? before_->c_str() : nullptr); }

Dataset DataTest::open(std::string_view content, std::string_view name) {
  options.sources = {folder / name};
  write_file(folder / name, content);
  return Dataset::open(options, notify);
}

std::string DataTest::refusal(std::string_view content, std::string_view name) {
  return refusal_of([&] { open(content, name); });
}

void TokenizerTest::SetUp() {
  try {
    data::describe_python();
  } catch (const Refusal& error) {
    const std::string why = error.what();
    if (why.find(" lacks ") == why.npos && !why.starts_with("cannot start")) throw;
    GTEST_SKIP() << why;
  }
  options.model_folder = folder / "model";
  options.seq_len = 512;
  std::filesystem::copy(fixture("data/model"), options.model_folder);
}

void TokenizerTest::use_template(const std::string& name) {
  write_file(options.model_folder / "chat_template.jinja", read_file(fixture("data/templates/" + name + ".jinja")));
}

std::vector<std::string> TokenizerTest::shown_rows() {
  std::istringstream page(preview_data(Dataset::open(options, notify), options, 100, notify));
  std::vector<std::string> rows;
  for (std::string line; std::getline(page, line);) {
    if (line.starts_with("  ")) rows.push_back(line.substr(2));
  }
  return rows;
}

std::vector<Ids> ids_of(const Dataset& dataset) { return column(dataset, &Row::ids); }
std::vector<Ids> labels_of(const Dataset& dataset) { return column(dataset, &Row::labels); }

std::string numbered_rows(const std::vector<int>& lengths) {
  std::string file;
  for (size_t i = 0; i < lengths.size(); ++i) {
    file += fmt::format("{{\"input_ids\":[{}]}}\n", fmt::join(Ids(lengths[i], static_cast<int32_t>(i)), ","));
  }
  return file;
}

}  // namespace spillway::test
