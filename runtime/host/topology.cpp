#include <hwloc.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <system_error>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/host/cgroup.h"
#include "runtime/host/host.h"
#include "runtime/ranks/job/launcher.h"

namespace spillway {
namespace {

struct HwlocDeleter {
  void operator()(hwloc_topology_t tree) const { hwloc_topology_destroy(tree); }
  void operator()(hwloc_bitmap_t bitmap) const { hwloc_bitmap_free(bitmap); }
};
using Tree = std::unique_ptr<hwloc_topology, HwlocDeleter>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, HwlocDeleter>;

Tree discover(bool with_pci_devices) {
  const auto check = [](int status) {
    if (status != 0) fail("hwloc cannot read this machine's topology: {}", std::generic_category().message(errno));
  };
  hwloc_topology_t handle = nullptr;
  check(hwloc_topology_init(&handle));
  Tree tree(handle);
  // sysfs tells all that we need. These two would visit every core in turn and read the database of device names.
  for (const char* slow : {"x86", "pci"}) {
    hwloc_topology_set_components(handle, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, slow);
  }
  hwloc_topology_set_cache_types_filter(handle, HWLOC_TYPE_FILTER_KEEP_NONE);
  if (with_pci_devices) hwloc_topology_set_type_filter(handle, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  check(hwloc_topology_load(handle));
  return tree;
}

int count_numa_nodes(const Tree& tree) { return hwloc_get_nbobjs_by_type(tree.get(), HWLOC_OBJ_NUMANODE); }

// The calling thread's mask, which the threads that it starts inherit.
Bitmap allowed_cpus(const Tree& tree) {
  Bitmap mask(hwloc_bitmap_alloc());
  if (hwloc_get_cpubind(tree.get(), mask.get(), HWLOC_CPUBIND_THREAD) != 0) hwloc_bitmap_fill(mask.get());
  hwloc_bitmap_and(mask.get(), mask.get(), hwloc_topology_get_allowed_cpuset(tree.get()));
  return mask;
}

// The CPUs of `mask` by cores, or one by one, with neighbours next to each other.
std::vector<Bitmap> units_of(const Tree& tree, const Bitmap& mask, hwloc_obj_type_t type) {
  std::vector<Bitmap> units;
  for (hwloc_obj_t unit = nullptr; (unit = hwloc_get_next_obj_by_type(tree.get(), type, unit)) != nullptr;) {
    if (hwloc_bitmap_intersects(unit->cpuset, mask.get()) == 0) continue;
    hwloc_bitmap_and(units.emplace_back(hwloc_bitmap_alloc()).get(), unit->cpuset, mask.get());
  }
  return units;
}

std::string list_of(const Bitmap& bitmap) {
  std::string list(hwloc_bitmap_list_snprintf(nullptr, 0, bitmap.get()), '\0');
  hwloc_bitmap_list_snprintf(list.data(), list.size() + 1, bitmap.get());
  return list;
}

// A policy from numactl or a job scheduler is what the user asked for, and ours would override it.
bool has_memory_policy(const Tree& tree) {
  if (hwloc_topology_is_thissystem(tree.get()) == 0) return false;
  const Bitmap nodes(hwloc_bitmap_alloc());
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  hwloc_get_membind(tree.get(), nodes.get(), &policy, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET);
  return policy == HWLOC_MEMBIND_BIND || policy == HWLOC_MEMBIND_INTERLEAVE;
}

// Null where the device is hidden from us, or no node is nearer than another.
Bitmap nodes_near(const Tree& tree, const std::string& pci_bus_id) {
  hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(tree.get(), pci_bus_id.c_str());
  if (device == nullptr) return nullptr;
  hwloc_const_nodeset_t nodes = hwloc_get_non_io_ancestor_obj(tree.get(), device)->nodeset;
  const int count = hwloc_bitmap_weight(nodes);
  if (count <= 0 || count >= count_numa_nodes(tree)) return nullptr;
  return Bitmap(hwloc_bitmap_dup(nodes));
}

std::string counted(int count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace

struct Topology::State {
  Tree tree;
  int allowed_cpus = 1;
  std::optional<int> cpu_quota;
  Bitmap preferred_nodes;
};

Topology::Topology(const std::string& pci_bus_id) : state_(std::make_unique<State>()) {
  state_->tree = discover(false);
  // Walking the PCI bus costs more than all the rest, and with one node there is nothing to choose.
  if (!pci_bus_id.empty() && numa_nodes() > 1 && !has_memory_policy(state_->tree)) {
    state_->tree = discover(true);
    state_->preferred_nodes = nodes_near(state_->tree, pci_bus_id);
  }
  state_->allowed_cpus = std::max(hwloc_bitmap_weight(allowed_cpus(state_->tree).get()), 1);
  state_->cpu_quota = cgroup_cpu_quota();
  if (const std::optional<Launcher> launcher = find_launcher(); state_->cpu_quota && launcher) {
    state_->cpu_quota = std::max(*state_->cpu_quota / std::max(launcher->local_size, 1), 1);
  }
}

Topology::~Topology() = default;

int Topology::cpus() const { return std::min(state_->allowed_cpus, state_->cpu_quota.value_or(state_->allowed_cpus)); }

int Topology::numa_nodes() const { return count_numa_nodes(state_->tree); }

std::string Topology::describe() const {
  std::string text = counted(cpus(), "CPU");
  if (cpus() < state_->allowed_cpus) text += fmt::format(" (the cgroup's quota, of {})", state_->allowed_cpus);
  text += ", " + counted(numa_nodes(), "NUMA node");
  if (state_->preferred_nodes) {
    text += fmt::format(", memory from node {} near the GPU", list_of(state_->preferred_nodes));
  }
  return text;
}

void Topology::bind_memory(std::byte* data, int64_t bytes) const {
  if (!state_->preferred_nodes || bytes <= 0) return;
  // Without HWLOC_MEMBIND_STRICT this is a preference. Containers often forbid the call, which costs only speed.
  hwloc_set_area_membind(state_->tree.get(), data, bytes, state_->preferred_nodes.get(), HWLOC_MEMBIND_BIND,
                         HWLOC_MEMBIND_BYNODESET);
}

std::string cpus_near(const std::string& pci_bus_id) {
  Tree tree = discover(false);
  const Bitmap mask = allowed_cpus(tree);
  if (pci_bus_id.empty() || count_numa_nodes(tree) == 1) return list_of(mask);
  tree = discover(true);
  if (hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(tree.get(), pci_bus_id.c_str())) {
    hwloc_const_cpuset_t near = hwloc_get_non_io_ancestor_obj(tree.get(), device)->cpuset;
    if (hwloc_bitmap_intersects(mask.get(), near) != 0) hwloc_bitmap_and(mask.get(), mask.get(), near);
  }
  return list_of(mask);
}

std::string share_of_cpus(const std::string& cpus, int index, int shares) {
  const Tree tree = discover(false);
  const Bitmap mask(hwloc_bitmap_alloc());
  hwloc_bitmap_list_sscanf(mask.get(), cpus.c_str());
  std::vector<Bitmap> units = units_of(tree, mask, HWLOC_OBJ_CORE);
  if (std::ssize(units) < shares) units = units_of(tree, mask, HWLOC_OBJ_PU);
  if (units.empty()) return cpus;
  const size_t begin = units.size() * index / shares;
  const size_t end = std::max(units.size() * (index + 1) / shares, begin + 1);
  hwloc_bitmap_zero(mask.get());
  for (size_t i = begin; i < end; ++i) hwloc_bitmap_or(mask.get(), mask.get(), units[i].get());
  return list_of(mask);
}

void bind_process(const std::string& cpus) {
  const Bitmap mask(hwloc_bitmap_alloc());
  hwloc_bitmap_list_sscanf(mask.get(), cpus.c_str());
  hwloc_set_cpubind(discover(false).get(), mask.get(), HWLOC_CPUBIND_PROCESS);  // A refusal costs only speed.
}

}  // namespace spillway
