#include "runtime/ranks/wire/sign_in.h"

#include <fmt/core.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <vector>

#include "runtime/ranks/job/watchdog.h"

namespace spillway {

SignIn::SignIn(const Launcher& launcher) : launcher_(launcher) {
  const char* folder = std::getenv("PMIX_SERVER_TMPDIR");
  const char* job = std::getenv("PMIX_NAMESPACE");
  if (folder != nullptr && job != nullptr) prefix_ = fmt::format("{}/spillway-{}-", folder, job);
  renew();
}

std::filesystem::path SignIn::file_of(int local_rank) const { return prefix_ + std::to_string(local_rank); }

void SignIn::renew() const {
  if (!prefix_.empty()) std::ofstream(file_of(launcher_.local_rank)) << '\n';
}

std::string SignIn::name_the_absent() const {
  const auto is_present = [&](int local_rank) {
    std::error_code error;
    const auto time = std::filesystem::last_write_time(file_of(local_rank), error);
    return !error && std::filesystem::file_time_type::clock::now() - time < std::chrono::seconds(2);
  };
  if (prefix_.empty() || launcher_.local_size == 0 || !is_present(launcher_.local_rank)) return "a rank";
  std::vector<int> absent;
  for (int local_rank = 0; local_rank < launcher_.local_size; ++local_rank) {
    if (!is_present(local_rank)) absent.push_back(local_rank);
  }
  if (launcher_.local_size == launcher_.size) return absent.empty() ? "MPI" : name_ranks(absent);
  if (absent.empty()) return "a rank on another machine";
  return fmt::format("local {} on the machine of rank {}", name_ranks(absent), launcher_.rank);
}

}  // namespace spillway
