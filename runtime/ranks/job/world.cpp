#include "runtime/ranks/world.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <tuple>

#include "runtime/host/host.h"
#include "runtime/kernels/backend.h"
#include "runtime/ranks/job/group.h"
#include "runtime/ranks/job/transport.h"

namespace spillway {
namespace {

constexpr int kWorldChannel = 0;

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// The ranks that gave the same values as `rank`.
std::vector<int> ranks_like(int rank, const std::vector<std::string>& hosts, const std::vector<std::string>& values) {
  std::vector<int> alike;
  for (int peer = 0; peer < std::ssize(hosts); ++peer) {
    if (hosts[peer] == hosts[rank] && values[peer] == values[rank]) alike.push_back(peer);
  }
  return alike;
}

int place_of(int rank, const std::vector<int>& ranks) {
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

int count_cpus_of(pid_t process) {
  cpu_set_t mask;
  return sched_getaffinity(process, sizeof(mask), &mask) == 0 ? CPU_COUNT(&mask) : 0;
}

// Unasked, mpirun gives each rank a single core, on which the CPU's update would crawl. Only Open MPI 4 says whether it
// was asked.
void warn_of_idle_cpus(const Launcher& launcher, const Notify& notify) {
  const bool was_asked = std::getenv("OMPI_MCA_hwloc_base_binding_policy") != nullptr;
  if (was_asked || launcher.local_size == 0 || !launcher.job_folder.empty() || launcher.rank != 0 || !notify) return;
  const int mine = count_cpus_of(0);
  const int all = count_cpus_of(getppid());
  if (2 * mine * launcher.local_size > all) return;
  notify(fmt::format("warning: mpirun has bound each rank to {} of {} CPUs; give it --bind-to none", mine, all));
}

class JobWorld final : public World {
 public:
  JobWorld(const Launcher& launcher, const WorldOptions& options, const std::string& gpu)
      : transport_(launcher, options) {
    const std::vector<std::string> hosts = all_gather(host_name());
    local_ranks_ = ranks_like(rank(), hosts, hosts);
    share_gpus(hosts, all_gather(gpu), options.notify);
    const std::string cpus = cpus_near(gpu);
    const std::vector<int> neighbours = ranks_like(rank(), hosts, all_gather(cpus));
    bind_process(share_of_cpus(cpus, place_of(rank(), neighbours), static_cast<int>(neighbours.size())));
  }

  int size() const override { return transport_.size(); }
  int rank() const override { return transport_.rank(); }
  int local_size() const override { return static_cast<int>(local_ranks_.size()); }
  int local_rank() const override { return place_of(rank(), local_ranks_); }
  int ranks_on_gpu() const override { return ranks_on_gpu_; }

  std::vector<std::string> all_gather(std::string_view mine) override { return collect(mine, size()); }
  std::vector<std::string> gather(std::string_view mine) override { return collect(mine, 1); }

  std::unique_ptr<Communicator> connect(int color, int key, bool on_gpu) override {
    const std::vector<std::string> colors = all_gather(std::to_string(color));
    const std::vector<std::string> keys = all_gather(std::to_string(key));
    Group group{ranks_like(rank(), colors, colors), 0, ++last_channel_};
    std::ranges::stable_sort(group.members, {}, [&](int member) { return std::stoi(keys[member]); });
    group.rank = place_of(rank(), group.members);
    return (on_gpu ? make_nccl_communicator : make_host_communicator)(transport_, group);
  }

 private:
  // The first `receivers` ranks get everyone's bytes.
  std::vector<std::string> collect(std::string_view mine, int receivers) {
    const auto message = [](int peer, const void* data, size_t bytes) {
      return Message{peer, static_cast<std::byte*>(const_cast<void*>(data)), static_cast<int64_t>(bytes)};
    };
    const auto transfer = [&](const void* data, size_t bytes, const auto& message_from) {
      std::vector<Message> sends;
      std::vector<Message> receives;
      for (int peer = 0; peer < size(); ++peer) {
        if (peer != rank() && peer < receivers) sends.push_back(message(peer, data, bytes));
        if (peer != rank() && rank() < receivers) receives.push_back(message_from(peer));
      }
      transport_.exchange("a gather", kWorldChannel, sends, receives);
    };
    const size_t length = mine.size();
    std::vector<size_t> lengths(size());
    transfer(&length, sizeof(length), [&](int peer) { return message(peer, &lengths[peer], sizeof(length)); });
    std::vector<std::string> all(rank() < receivers ? size() : 0);
    transfer(mine.data(), length, [&](int peer) {
      all[peer].resize(lengths[peer]);
      return message(peer, all[peer].data(), lengths[peer]);
    });
    if (!all.empty()) all[rank()] = mine;
    return all;
  }

  void share_gpus(const std::vector<std::string>& hosts, const std::vector<std::string>& gpus, const Notify& notify) {
    if (std::ranges::any_of(gpus, &std::string::empty)) return;
    ranks_on_gpu_ = static_cast<int>(ranks_like(rank(), hosts, gpus).size());
    std::set<std::tuple<std::string, std::string>> distinct;
    for (int peer = 0; peer < size(); ++peer) distinct.emplace(hosts[peer], gpus[peer]);
    if (std::ssize(distinct) == size()) return;
    let_nccl_share_gpus(rank(), local_size() == size());
    if (rank() == 0 && notify) {
      notify(fmt::format("warning: {} ranks share {} GPU{}, which is slower than one rank a GPU", size(),
                         distinct.size(), distinct.size() == 1 ? "" : "s"));
    }
  }

  Transport transport_;
  std::vector<int> local_ranks_;
  int ranks_on_gpu_ = 1;
  int last_channel_ = kWorldChannel;
};

}  // namespace

std::unique_ptr<World> join_world(const WorldOptions& options) {
  const std::optional<Launcher> launcher = find_launcher();
  if (!launcher || (launcher->size == 1 && launcher->job_folder.empty())) refuse_foreign_launcher();
  if (!launcher || launcher->size == 1) return make_lone_world();
  if (!(options.timeout_seconds > 0)) refuse("the ranks' timeout is {} s; give one above 0", options.timeout_seconds);
  warn_of_idle_cpus(*launcher, options.notify);
  return std::make_unique<JobWorld>(*launcher, options, options.use_gpu ? choose_gpu(launcher->local_rank) : "");
}

}  // namespace spillway
