#include "optim/session/disk_probe.h"

#include <algorithm>
#include <future>

#include "runtime/base/random.h"
#include "runtime/base/stopwatch.h"
#include "runtime/base/units.h"
#include "runtime/host/cache_folder.h"
#include "runtime/host/host.h"
#include "runtime/io/json.h"
#include "runtime/io/replace.h"
#include "runtime/io/spill_file.h"

namespace spillway {
namespace {

constexpr int64_t kRequestBytes = 32 * kMiB;
constexpr int64_t kMostRequests = 64;
constexpr double kSecondsEach = 0.5;

// Calls move(request) until `is_over(requests so far)`, and gives the rate.
template <class Move, class IsOver>
double rate_of(const Move& move, const IsOver& is_over) {
  const Stopwatch watch;
  int64_t requests = 0;
  do {
    move(requests++);
  } while (!is_over(requests, watch.seconds()));
  return static_cast<double>(requests * kRequestBytes) / watch.seconds();
}

}  // namespace

DiskRates probe_disk(const std::filesystem::path& folder) {
  const int64_t room = std::clamp<int64_t>(examine_disk(folder).free_bytes / 4 / kRequestBytes, 2, kMostRequests);
  SpillFile file(folder, room * kRequestBytes);
  const HostPages memory(2 * kRequestBytes, Topology());
  const std::span in(memory.data(), kRequestBytes);
  const std::span out(memory.data() + kRequestBytes, kRequestBytes);
  // Some disks compress, and state does not.
  auto* words = reinterpret_cast<uint32_t*>(out.data());
  for (uint32_t word = 0; word < kRequestBytes / 4; ++word) words[word] = RandomKey{1}.bits(word);

  // What was never written is read without asking the disk.
  int64_t written = 0;
  const auto read = [&](int64_t request) { file.read(request % written * kRequestBytes, in); };
  DiskRates rates;
  rates.write_bytes = rate_of(
      [&](int64_t /*request*/) { file.write(written++ * kRequestBytes, out); },
      [&](int64_t requests, double seconds) { return requests == room || (requests >= 2 && seconds > kSecondsEach); });
  rates.read_bytes = rate_of(read, [](int64_t /*requests*/, double seconds) { return seconds > kSecondsEach; });

  // A step writes back what it reads, so both directions move as many bytes.
  const double both = rate_of(
      [&](int64_t request) {
        std::future<void> reading = std::async(std::launch::async, read, request + written / 2);
        file.write(request % written * kRequestBytes, out);
        reading.get();
      },
      [](int64_t requests, double seconds) { return requests == kMostRequests || seconds > 2 * kSecondsEach; });
  // The quicker direction runs beside the slower for its own time, and the slower has the rest alone.
  const auto [slower, quicker] = std::minmax(rates.read_bytes, rates.write_bytes);
  const double together = 1 / both - (1 / slower - 1 / quicker);
  rates.duplex_share = together * quicker <= 1 ? 1 : std::max(0.1, 1 / (together * quicker));
  return rates;
}

DiskRates rates_of_disk(const std::filesystem::path& folder, Probing probing, const Notify& notify) {
  const std::filesystem::path cached =
      cache_folder().empty() ? "" : cache_folder() / "disks" / fmt::format("{:x}.json", examine_disk(folder).identity);
  try {
    if (probing != Probing::kAlways) return read_disk_rates(Json::read(cached));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): missing or damaged, so it is measured again.
  }
  if (probing == Probing::kNever) {
    notify(fmt::format("The disk is taken to move {:g} GB/s until `spillway doctor --offload-dir` has measured it.",
                       DiskRates{}.read_bytes / 1e9));
    return {};
  }
  const DiskRates rates = probe_disk(folder);
  try {
    std::filesystem::create_directories(cached.parent_path());
    replace_file(cached, disk_rates_text(rates));
  } catch (const std::runtime_error& error) {
    notify(fmt::format("warning: the disk's rates are not cached ({}); set SPILLWAY_CACHE to a writable folder",
                       error.what()));
  }
  return rates;
}

}  // namespace spillway
