#include "runtime/cpu/rows.h"
#include "runtime/kernels/delta_plain.h"

namespace spillway {
namespace {

struct LoneThread {
  static constexpr bool kRunsAlongColumns = false;

  template <class Index, class Body>
  static void each(Index count, const Body& body) {
    for (Index i = 0; i < count; ++i) body(i);
  }
};

struct CpuRunner {
  template <class Work>
  void items(DType type, int64_t count, const Work& work) const {
    constexpr int64_t kElementsAnItem = 256;
    for_each_row(type, count, kElementsAnItem, [&]<class T>(T, int64_t item) { work.template run<T>(item); });
  }

  template <class Work>
  void teams(DType type, int64_t count, const Work& work) const {
    with_type(type, [&]<class T>(T) {
      parallel_blocks(count, 1,
                      [&](int64_t team, int64_t /*end*/) { work.template run<T, LoneThread>(static_cast<int>(team)); });
    });
  }
};

}  // namespace

std::unique_ptr<PlainDeltaKernels> PlainDeltaKernels::on_cpu() {
  return std::make_unique<delta::PlainKernels<CpuRunner>>(CpuRunner{});
}

}  // namespace spillway
