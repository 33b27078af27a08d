#include "optim/session/probe.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>

#include "chunks/tiers/pinned_pool.h"
#include "optim/update/optimizer.h"
#include "runtime/base/stopwatch.h"
#include "runtime/base/units.h"
#include "runtime/graph/op.h"
#include "runtime/host/parallel.h"
#include "runtime/kernels/glu.h"
#include "runtime/kernels/product.h"
#include "runtime/ops/fp8_values.h"

namespace spillway {
namespace {

constexpr int64_t kGateWidth = 8192;

// Zeros would flatter: a GPU multiplies them faster, since they draw less power.
void fill_randomly(std::byte* data, DType type, int64_t count) {
  with_type(type, [&]<class T>(T) {
    parallel_blocks(count, 65536, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const uint32_t random = RandomKey{1}.bits(i);
        const auto bell = static_cast<float>((random & 0xffff) + (random >> 16)) * 0x1p-16F - 1;
        reinterpret_cast<T*>(data)[i] = narrow<T>(bell);
      }
    });
  });
}

// A CPU update with memory of its own.
class HostUpdate {
 public:
  HostUpdate(const StateFormat& format, int64_t elements)
      : planes_(format, elements),
        weight_bytes_(elements * size_of(format.weights)),
        gradient_bytes_(elements * size_of(format.gradients)),
        pages_(weight_bytes_ + gradient_bytes_ + planes_.bytes, Topology()),
        coefficients_(update_coefficients({}, format.moments, 1e-5, 0, 1)) {
    std::byte* state = pages_.data() + weight_bytes_ + gradient_bytes_;
    const auto plane = [&](int i) {
      return MomentPlane{state + planes_.moments[i], reinterpret_cast<uint16_t*>(state + planes_.tops[i])};
    };
    span_ = {format, pages_.data(), pages_.data() + weight_bytes_, state + planes_.extra, plane(0), plane(1), elements};
    fill_randomly(pages_.data(), format.weights, elements);
    fill_randomly(pages_.data() + weight_bytes_, format.gradients, elements);
  }

  double seconds(VectorUnit unit, int repeats, UpdatePart part = UpdatePart::kWhole) const {
    std::vector<double> times;
    for (Stopwatch watch; std::ssize(times) < repeats; times.push_back(watch.lap()))
      update_on_cpu(span_, coefficients_, unit, part);
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  double bytes_a_second(int repeats) const {
    return static_cast<double>(2 * (weight_bytes_ + planes_.bytes) + gradient_bytes_) /
           seconds(widest_vector_unit(), repeats);
  }

 private:
  StatePlanes planes_;
  int64_t weight_bytes_;
  int64_t gradient_bytes_;
  HostPages pages_;
  UpdateCoefficients coefficients_;
  UpdateSpan span_;
};

class Probe {
 public:
  Probe(Backend& backend, World& world)
      : world_(world),
        gpu_(backend.device().is_gpu),
        has_fp8_(backend.device().abilities.multiplies_fp8()),
        half_(gpu_ ? 384 * kMiB : 32 * kMiB),
        device_(backend.allocate(2 * half_)),
        pool_(backend, 2 * half_, {}),
        compute_(backend.make_stream()),
        up_(pool_.make_copy_stream()),
        down_(pool_.make_copy_stream()),
        kernels_(backend.make_kernels(*compute_)) {}

  Rates run() {
    Rates rates;
    measure_kernels(rates);
    measure_link_and_host(rates);
    return rates;
  }

 private:
  void wait_for_other_ranks() { world_.all_gather(""); }

  // Seconds a call, over about `duration`, after as long again to warm up and let the clocks settle.
  template <class Body>
  double seconds_a_call(double duration, int burst, const Body& body) {
    double seconds = 0;
    body();
    compute_->synchronize();
    wait_for_other_ranks();
    for (int phase = 0; phase < 2; ++phase) {
      int calls = 0;
      const Stopwatch watch;
      do {
        for (int i = 0; i < (gpu_ ? burst : 1); ++i, ++calls) body();
        compute_->synchronize();
      } while (watch.seconds() < duration);
      seconds = watch.seconds() / calls;
    }
    return seconds;
  }

  // Inputs lie in the arena's first half, and outputs in its second.
  void load_inputs(DType type) {
    fill_randomly(pool_.data(), type, half_ / size_of(type));
    up_->copy(device_.get(), pool_.data(), half_);
    up_->synchronize();
  }

  Workspace half(int index) const { return Workspace({device_.get() + index * half_, static_cast<size_t>(half_)}); }

  void gate(int64_t rows) {
    kernels_->of<GluKernels>().glu({}, half(0).take(DType::kBf16, rows, kGateWidth),
                                   half(1).take(DType::kBf16, rows, kGateWidth / 2));
  }

  // Of a product and `between` together.
  template <class Body>
  double product_seconds(DType type, int64_t side, double duration, const Body& between) {
    Workspace inputs = half(0);
    const Product product{.a = inputs.take(type, 2 * side, side),
                          .b = inputs.take(type, 2 * side, side),
                          .out = half(1).take(type, 2 * side, 2 * side),
                          .transpose_b = true};
    return seconds_a_call(duration, 16, [&] {
      kernels_->of<ProductKernels>().multiply(product);
      between();
    });
  }

  // The same product in fp8.
  template <class Body>
  double fp8_product_seconds(int64_t side, double duration, const Body& between) {
    const Matrix out = half(1).take(DType::kBf16, 2 * side, 2 * side);
    const auto codes = [&](int index, Fp8Format format) {
      std::byte* room = device_.get() + 2 * half_ - (index + 1) * ops::fp8_bytes(2 * side, side);
      const Fp8Matrix matrix = ops::fp8_in(room, format, 2 * side, side);
      kernels_->of<Fp8CastKernels>().cast(half(0).take(DType::kBf16, 2 * side, side), {.straight = matrix});
      return matrix;
    };
    const Fp8Product product{.a = codes(0, Fp8Format::kE5m2), .b = codes(1, Fp8Format::kE4m3), .out = out};
    return seconds_a_call(duration, 16, [&] {
      kernels_->of<ProductKernels>().multiply_fp8(product);
      between();
    });
  }

  void measure_kernels(Rates& rates) {
    const auto flops = [](int64_t side) { return 8 * static_cast<double>(side * side * side); };
    load_inputs(DType::kFp32);
    const int64_t fp32_side = gpu_ ? 2048 : 512;
    rates.fp32_product_flops = flops(fp32_side) / product_seconds(DType::kFp32, fp32_side, 0.04, [] {});

    load_inputs(DType::kBf16);
    const int64_t rows = half_ / (2 * kGateWidth);
    const double gate_seconds = seconds_a_call(0.02, 16, [&] { gate(rows); });
    rates.device_bytes = 1.5 * static_cast<double>(half_) / gate_seconds;
    rates.launch_seconds = seconds_a_call(0.005, 256, [&] { gate(1); });
    // Power limits a GPU's products. In a step, lighter kernels lie between them, and the clock stays higher.
    rates.product_flops =
        gpu_ ? flops(4096) / (product_seconds(DType::kBf16, 4096, 0.5, [&] { gate(rows); }) - gate_seconds)
             : flops(512) / product_seconds(DType::kBf16, 512, 0.04, [] {});
    if (!gpu_) rates.fp8_speedup = 1;
    if (gpu_ && has_fp8_) {
      const double seconds = fp8_product_seconds(4096, 0.15, [&] { gate(rows); }) - gate_seconds;
      rates.fp8_speedup = flops(4096) / seconds / rates.product_flops;
    }
    // Compiling cuDNN's kernels would take longer than the whole probe. They reach about this share of a product's
    // rate.
    rates.attention_flops = rates.product_flops * (gpu_ ? 0.76 : 0.25);
  }

  // Copies in the given directions while `meanwhile` runs, and returns the mean rate of one direction.
  template <class Body>
  double link_rate(bool up, bool down, const Body& meanwhile) {
    wait_for_other_ranks();
    std::atomic<bool> done = false;
    const auto copier = [&](Stream& stream, std::byte* to, std::byte* from) {
      return std::async(std::launch::async, [&, to, from, stream = &stream] {
        const Stopwatch watch;
        int64_t bytes = 0;
        do {
          stream->copy(to, from, half_);
          stream->synchronize();
          bytes += half_;
        } while (!done);
        return static_cast<double>(bytes) / watch.seconds();
      });
    };
    std::vector<std::future<double>> copiers;
    if (up) copiers.push_back(copier(*up_, device_.get(), pool_.data()));
    if (down) copiers.push_back(copier(*down_, pool_.data() + half_, device_.get() + half_));
    meanwhile();
    done = true;
    double sum = 0;
    for (std::future<double>& rate : copiers) sum += rate.get();
    return sum / static_cast<double>(copiers.size());
  }

  // The best of a few tries, since on a virtual machine a short burst often runs slower than steady work does.
  double coded_elements_a_second(int64_t elements) {
    const HostUpdate update({DType::kBf16, DType::kBf16, false, Moments::kInt8}, elements);
    wait_for_other_ranks();
    double seconds = INFINITY;
    for (int i = 0; i < 4; ++i) seconds = std::min(seconds, update.seconds(widest_vector_unit(), 3));
    return static_cast<double>(elements) / seconds;
  }

  void measure_link_and_host(Rates& rates) {
    const auto idle = [] { std::this_thread::sleep_for(std::chrono::milliseconds(80)); };
    rates.upload_bytes = link_rate(true, false, idle);
    rates.download_bytes = link_rate(false, true, idle);
    rates.duplex_bytes = link_rate(true, true, idle);

    const int64_t elements = half_ / 4;
    rates.host_coded_elements = coded_elements_a_second(elements);
    const HostUpdate update({DType::kBf16, DType::kBf16}, elements);
    wait_for_other_ranks();
    rates.host_update_bytes = update.bytes_a_second(5);
    const double whole = update.seconds(widest_vector_unit(), 3);
    const double weights_only = update.seconds(widest_vector_unit(), 3, UpdatePart::kWeights);
    rates.weights_only_speedup = std::clamp(whole / weights_only, 1.0, 26.0 / 18);  // At most as their bytes.
    wait_for_other_ranks();
    rates.contended_duplex_bytes =
        link_rate(true, true, [&] { rates.contended_update_bytes = update.bytes_a_second(5); });
  }

  World& world_;
  bool gpu_;
  bool has_fp8_;
  int64_t half_;
  MemoryHold device_;
  PinnedPool pool_;
  std::unique_ptr<Stream> compute_, up_, down_;
  std::unique_ptr<Kernels> kernels_;
};

}  // namespace

Rates probe_rates(Backend& backend, World& world) { return Probe(backend, world).run(); }

double cpu_update_rate(const StateFormat& format, VectorUnit unit, int64_t elements, int repeats, UpdatePart part) {
  elements = round_up(elements, kBlockElements);
  return static_cast<double>(elements) / HostUpdate(format, elements).seconds(unit, repeats, part);
}

}  // namespace spillway
