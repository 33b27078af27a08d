#include "runtime/ranks/world.h"

namespace spillway {
namespace {

class LoneWorld final : public World {
 public:
  int size() const override { return 1; }
  int rank() const override { return 0; }
  int local_size() const override { return 1; }
  int local_rank() const override { return 0; }
  std::vector<std::string> all_gather(std::string_view mine) override { return {std::string(mine)}; }
  std::vector<std::string> gather(std::string_view mine) override { return all_gather(mine); }

  std::unique_ptr<Communicator> connect(int /*color*/, int /*key*/, bool /*on_gpu*/) override {
    fail("one rank has nobody to connect to");
  }
};

}  // namespace

std::unique_ptr<World> make_lone_world() { return std::make_unique<LoneWorld>(); }

}  // namespace spillway
