#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

namespace spillway {

struct HostMemoryLimit {
  int64_t available = 0;  // What this process may still take.
  std::string source;     // What sets it, for messages: "free memory", or "the cgroup limit of 8 GiB (<file>)".
};

// The lesser of free memory and the room under every cgroup (v1 or v2) above this process. `root` stands for "/".
HostMemoryLimit host_memory_limit(const std::filesystem::path& root = "/");

// This process's resident memory, now and at its highest.
int64_t resident_bytes();
int64_t peak_resident_bytes();

// The cores and the memory that this process may use, narrowed to those near one GPU.
class Topology {
 public:
  // `pci_bus_id` is the GPU's ("0000:3b:00.0"), or empty for no GPU.
  explicit Topology(const std::string& pci_bus_id = "");
  ~Topology();
  Topology(const Topology&) = delete;
  Topology& operator=(const Topology&) = delete;

  int cpus() const;  // Hardware threads that the affinity mask and the cgroup's CPU quota allow this rank.
  int numa_nodes() const;
  std::string describe() const;

  // Prefers the nodes near the GPU for pages of this range that are not yet touched. Others take what does not fit.
  void bind_memory(std::byte* data, int64_t bytes) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The CPUs near that GPU which this thread may use, as a list like "0-7,16-23". All that it may use if none is near.
std::string cpus_near(const std::string& pci_bus_id);

// Share `index` of `shares` of such a list: whole cores if there are enough, and never less than one CPU.
std::string share_of_cpus(const std::string& cpus, int index, int shares);

// Binds every thread. Memory follows, since a page comes from the node that first touches it.
void bind_process(const std::string& cpus);

// Zeroed host memory of exactly the size asked for (to a page), on huge pages where the kernel has them, already
// touched by all threads so that pinning it is quick.
class HostPages {
 public:
  HostPages(int64_t bytes, const Topology& topology);
  ~HostPages();
  HostPages(const HostPages&) = delete;
  HostPages& operator=(const HostPages&) = delete;

  std::byte* data() const { return data_; }
  int64_t bytes() const { return bytes_; }

 private:
  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace spillway
