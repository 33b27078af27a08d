#include "optim/session/disk_probe.h"

#include <algorithm>
#include <future>
#include <vector>

#include "runtime/base/random.h"
#include "runtime/base/stopwatch.h"
#include "runtime/base/units.h"
#include "runtime/host/cache_folder.h"
#include "runtime/host/host.h"
#include "runtime/io/json.h"
#include "runtime/io/replace.h"

namespace spillway {
namespace {

constexpr int64_t kRequestBytes = 32 * kMiB;
constexpr int64_t kMostRequests = 128;

// So many fit the probe's file.
int64_t requests_in(const DiskInfo& disk) {
  return std::clamp<int64_t>(disk.free_bytes / 4 / kRequestBytes, 2, kMostRequests);
}

// Calls move(request) for that long, or that often. Only the later half counts: caches and the credits of virtual disks
// make the start look better than a step will be.
template <class Move>
double rate_of(const Move& move, double seconds, int64_t most_requests) {
  const Stopwatch watch;
  std::vector<double> times = {0};
  for (int64_t request = 0; request < 2 || (request < most_requests && times.back() < seconds); ++request) {
    move(request);
    times.push_back(watch.seconds());
  }
  const auto half = std::ranges::upper_bound(times, times.back() / 2) - 1;
  return static_cast<double>((times.end() - 1 - half) * kRequestBytes) / (times.back() - *half);
}

}  // namespace

DiskRates probe_disk(const std::filesystem::path& folder) {
  const int64_t room = requests_in(examine_disk(folder));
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
  rates.write_bytes = rate_of([&](int64_t /*request*/) { file.write(written++ * kRequestBytes, out); }, 2, room);
  rates.read_bytes = rate_of(read, 1.5, 2 * kMostRequests);

  // A step writes back what it reads, so both directions move as many bytes.
  const double both = rate_of(
      [&](int64_t request) {
        std::future<void> reading = std::async(std::launch::async, read, request + written / 2);
        file.write(request % written * kRequestBytes, out);
        reading.get();
      },
      1.5, kMostRequests);
  // The quicker direction runs beside the slower for its own time, and the slower has the rest alone.
  const auto [slower, quicker] = std::minmax(rates.read_bytes, rates.write_bytes);
  const double together = 1 / both - (1 / slower - 1 / quicker);
  rates.duplex_share = together * quicker <= 1 ? 1 : std::max(0.1, 1 / (together * quicker));
  return rates;
}

bool has_room_to_probe(const DiskInfo& disk, std::optional<int64_t> disk_space) {
  return !disk.is_memory &&
         requests_in(disk) * kRequestBytes <= std::min(disk.free_bytes, disk_space.value_or(INT64_MAX));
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
