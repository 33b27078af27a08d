#include "runtime/host/cgroup.h"

#include <algorithm>
#include <limits>
#include <string>

#include "runtime/base/numeric.h"
#include "runtime/host/files.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = int64_t{1} << 62;  // v1 writes "no limit" as a number near 2^63.

struct Cgroup {
  fs::path folder;
  bool v2 = false;
};

bool lists(std::string_view names, std::string_view name) {
  const auto fields = split_fields(names, ",");
  return std::find(fields.begin(), fields.end(), name) != fields.end();
}

// mountinfo writes white space and backslashes in paths as three octal digits: "\040".
fs::path unescape(std::string_view field) {
  std::string path;
  for (size_t i = 0; i < field.size(); ++i) {
    if (field[i] == '\\' && i + 3 < field.size()) {
      path += static_cast<char>((field[i + 1] - '0') * 64 + (field[i + 2] - '0') * 8 + (field[i + 3] - '0'));
      i += 3;
    } else {
      path += field[i];
    }
  }
  return path;
}

// Where this process is in a hierarchy. The lines read "4:cpu,cpuacct:/path" for v1 and "0::/path" for v2.
std::optional<fs::path> membership(const fs::path& root, std::string_view controller, bool v2) {
  for (const std::string& line : read_lines(root / "proc/self/cgroup")) {
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (v2 ? controllers.empty() : lists(controllers, controller)) return line.substr(second + 1);
  }
  return std::nullopt;
}

// Every visible cgroup that holds this process and may have `controller`, outermost first.
std::vector<Cgroup> enclosing_cgroups(const fs::path& root, std::string_view controller) {
  std::vector<Cgroup> cgroups;
  for (const std::string& line : read_lines(root / "proc/self/mountinfo")) {
    // "id parent device subtree mount-point options [tags] - type source controllers"
    const auto fields = split_fields(line);
    const auto dash = std::find(fields.begin(), fields.end(), "-");
    if (dash - fields.begin() < 6 || fields.end() - dash < 3) continue;
    const bool v2 = dash[1] == "cgroup2";
    if (!v2 && !(dash[1] == "cgroup" && lists(fields.back(), controller))) continue;
    const auto own = membership(root, controller, v2);
    if (!own) continue;

    // A container mounts only its own subtree, which the path from /proc/self/cgroup may or may not start with.
    fs::path folder = root / unescape(fields[4]).relative_path();
    cgroups.push_back({folder, v2});
    for (const fs::path& name : own->lexically_relative(unescape(fields[3]))) {
      if (name == "." || name == "..") break;
      folder /= name;
      cgroups.push_back({folder, v2});
    }
  }
  return cgroups;
}

// Shared memory and locked pages are not on the two file lists, so they stay counted.
int64_t unreclaimable_bytes(const Cgroup& cgroup) {
  const fs::path stat = cgroup.folder / "memory.stat";
  const int64_t usage =
      read_number(cgroup.folder / (cgroup.v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  const int64_t cache = read_entry(stat, cgroup.v2 ? "active_file" : "total_active_file").value_or(0) +
                        read_entry(stat, cgroup.v2 ? "inactive_file" : "total_inactive_file").value_or(0);
  return std::max<int64_t>(usage - cache, 0);
}

}  // namespace

std::vector<CgroupMemoryLimit> cgroup_memory_limits(const fs::path& root) {
  std::vector<CgroupMemoryLimit> limits;
  for (const Cgroup& cgroup : enclosing_cgroups(root, "memory")) {
    const auto add = [&](const char* name, const char* key = nullptr) {
      const fs::path file = cgroup.folder / name;
      const int64_t limit = (key == nullptr ? read_number(file) : read_entry(file, key)).value_or(kUnlimited);
      if (limit >= 0 && limit < kUnlimited) limits.push_back({limit, unreclaimable_bytes(cgroup), file});
    };
    if (cgroup.v2) {
      add("memory.max");
      add("memory.high");  // Above it a process whose pages cannot be reclaimed is throttled to a crawl.
    } else {
      add("memory.limit_in_bytes");
      add("memory.stat", "hierarchical_memory_limit");  // The only trace of a parent that the container cannot see.
    }
  }
  return limits;
}

std::optional<int> cgroup_cpu_quota(const fs::path& root) {
  constexpr int64_t kNone = std::numeric_limits<int>::max();
  int64_t cpus = kNone;
  for (const auto& [folder, v2] : enclosing_cgroups(root, "cpu")) {
    const int64_t quota = read_number(folder / (v2 ? "cpu.max" : "cpu.cfs_quota_us")).value_or(0);
    const int64_t period = read_number(folder / (v2 ? "cpu.max" : "cpu.cfs_period_us"), v2 ? 1 : 0).value_or(0);
    if (quota > 0 && period > 0) cpus = std::min(cpus, ceil_div(quota, period));
  }
  if (cpus == kNone) return std::nullopt;
  return static_cast<int>(cpus);
}

}  // namespace spillway
