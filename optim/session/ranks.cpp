#include "optim/session/ranks.h"

#include <algorithm>
#include <mutex>

namespace spillway {
namespace {

// Exactly one rank has the primary copy of each element, and the others leave zeros, so the bits can be merged.
void assemble(World& world, const ChunkManager& chunks, Field field, const std::string& name, int64_t first,
              std::span<float> out, bool on_all) {
  std::ranges::fill(out, 0.0F);
  const bool holds_some = chunks.read(field, name, first, out);
  const std::string_view mine(reinterpret_cast<const char*>(out.data()), holds_some ? out.size_bytes() : 0);
  auto* merged = reinterpret_cast<char*>(out.data());
  for (const std::string& theirs : on_all ? world.all_gather(mine) : world.gather(mine)) {
    std::transform(theirs.begin(), theirs.end(), merged, merged, std::bit_or<>());
  }
}

struct Request {
  int64_t first = 0;
  int64_t count = 0;
};

class ServedSource final : public TensorSource {
 public:
  ServedSource(World& world, const ChunkManager& chunks, Field field) : world_(world), chunks_(chunks), field_(field) {}

  void read(const std::string& name, int64_t first, std::span<float> out) const override {
    const std::lock_guard lock(mutex_);
    const Request request{first, std::ssize(out)};
    world_.all_gather(std::string(reinterpret_cast<const char*>(&request), sizeof request) + name);
    assemble(world_, chunks_, field_, name, first, out, false);
  }

  // Until rank 0 sends an empty request.
  void serve() const {
    std::vector<float> values;
    for (std::string message; !(message = world_.all_gather("").front()).empty();) {
      Request request;
      std::memcpy(&request, message.data(), sizeof request);
      values.resize(request.count);
      assemble(world_, chunks_, field_, message.substr(sizeof request), request.first, values, false);
    }
  }

 private:
  World& world_;
  const ChunkManager& chunks_;
  Field field_;
  mutable std::mutex mutex_;
};

}  // namespace

void GatheredSource::read(const std::string& name, int64_t first, std::span<float> out) const {
  if (world_.size() == 1) return FieldSource(chunks_, field_).read(name, first, out);
  assemble(world_, chunks_, field_, name, first, out, true);
}

void read_on_first_rank(World& world, const ChunkManager& chunks, Field field,
                        const std::function<void(const TensorSource&)>& body) {
  if (world.size() == 1) return body(FieldSource(chunks, field));
  const ServedSource source(world, chunks, field);
  fail_together(world, [&] {
    if (world.rank() != 0) return source.serve();
    try {
      body(source);
    } catch (...) {
      world.all_gather("");
      throw;
    }
    world.all_gather("");
  });
}

}  // namespace spillway
