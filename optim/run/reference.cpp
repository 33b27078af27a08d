#include "optim/run/reference.h"

#include <algorithm>
#include <numeric>

#include "runtime/base/hash.h"
#include "runtime/base/stopwatch.h"
#include "runtime/io/file.h"

namespace spillway {
namespace {

constexpr const char* kReferenceFile = "reference.bin";
constexpr double kSecondsBetweenNotes = 30;

struct Entry {
  uint64_t key = 0;
  double sum = 0;
};

}  // namespace

std::vector<double> row_log_probabilities(Session& session, std::span<const Sequence> sequences) {
  const std::vector<float> tokens = session.forward(sequences, {.log_probabilities = true}).log_probabilities;
  std::vector<double> sums;
  auto next = tokens.begin();
  for (const Sequence& sequence : sequences) {
    for (const Row& row : sequence) {
      sums.push_back(std::accumulate(next, next + std::ssize(row.ids), 0.0));
      next += std::ssize(row.ids);
    }
  }
  return sums;
}

uint64_t Reference::key_of(const Row& row) {
  return Hash().add(std::as_bytes(row.ids)).add(std::as_bytes(row.labels)).value();
}

void Reference::read(const std::filesystem::path& checkpoint) {
  if (!std::filesystem::exists(checkpoint / kReferenceFile)) return;
  const File file = File::open(checkpoint / kReferenceFile);
  std::vector<Entry> entries(file.size() / sizeof(Entry));
  file.read(0, std::as_writable_bytes(std::span(entries)));
  for (const Entry& entry : entries) sums_.emplace(entry.key, entry.sum);
}

void Reference::write(const std::filesystem::path& checkpoint) const {
  if (sums_.empty()) return;
  std::vector<Entry> entries;
  entries.reserve(sums_.size());
  for (const auto& [key, sum] : sums_) entries.push_back({key, sum});
  std::ranges::sort(entries, {}, &Entry::key);
  File file = File::create(checkpoint / kReferenceFile);
  file.write(0, std::as_bytes(std::span(entries)));
  file.sync();
}

bool Reference::covers(const Sequence& sequence) const {
  return std::ranges::all_of(sequence, [&](const Row& row) { return sums_.contains(key_of(row)); });
}

bool Reference::covers(const Dataset& data) const {
  for (int64_t index = 0; index < data.sequences(); ++index) {
    if (!covers(data.batch(0, index, 1).front())) return false;
  }
  return true;
}

// In the first epoch's batches, so that the first step finds the very same sums.
void Reference::compute(Session& session, const Dataset& data, const Notify& notify) {
  const int batch = session.training_step().options().batch;
  Stopwatch since_note;
  for (int64_t first = 0; first < data.sequences(); first += batch) {
    const std::vector<Sequence> sequences = data.batch(0, first, batch);
    if (std::ranges::all_of(sequences, [&](const Sequence& sequence) { return covers(sequence); })) continue;
    const std::vector<double> sums = row_log_probabilities(session, sequences);
    auto sum = sums.begin();
    for (const Sequence& sequence : sequences) {
      for (const Row& row : sequence) sums_.emplace(key_of(row), *sum++);
    }
    if (since_note.seconds() < kSecondsBetweenNotes) continue;
    since_note.lap();
    notify(fmt::format("The first model has scored {} of {} pairs.", first + std::ssize(sequences), data.sequences()));
  }
}

}  // namespace spillway
