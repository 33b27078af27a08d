#include "optim/update/clip.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "optim/update/optimizer.h"
#include "placement/step/step_ops.h"
#include "runtime/kernels/basic.h"
#include "runtime/kernels/product.h"
#include "runtime/kernels/sums.h"
#include "runtime/ranks/together.h"

namespace spillway {
namespace {

constexpr int64_t kPartials = 1024;
constexpr int64_t kPiece = 1 << 19;  // Elements that are scaled at once.

// The kernels and the scratch memory for the tensors of one space.
class Site {
 public:
  explicit Site(Backend& backend)
      : memory_(backend.allocate(2 * kAlignment + 8 * kPartials + 8 * kPiece)),
        stream_(backend.make_stream()),
        kernels_(backend.make_kernels(*stream_)) {}

  double share(Matrix values, double p) {
    kernels_->of<SumKernels>().power_sum(values, p, {reinterpret_cast<double*>(partials()), kPartials},
                                         reinterpret_cast<double*>(sum()));
    double result = 0;
    stream_->copy(reinterpret_cast<std::byte*>(&result), sum(), sizeof result);
    stream_->synchronize();
    return result;
  }

  // As a product with a matrix of one element, in fp32, so that a 16-bit value is rounded once.
  void scale(Matrix values, float factor) {
    const Matrix scalar{memory_.get(), DType::kFp32, 1, 1};
    stream_->copy(scalar.data, reinterpret_cast<const std::byte*>(&factor), sizeof factor);
    stream_->synchronize();
    for (int64_t first = 0; first < values.cols; first += kPiece) {
      const int64_t count = std::min(kPiece, values.cols - first);
      const Matrix wide{partials() + 8 * kPartials, DType::kFp32, 1, count};
      const Matrix scaled{wide.data + 4 * kPiece, DType::kFp32, 1, count};
      kernels_->of<BasicKernels>().copy(values.columns(first, count), wide);
      kernels_->of<ProductKernels>().multiply({.a = scalar, .b = wide, .out = scaled});
      kernels_->of<BasicKernels>().copy(scaled, values.columns(first, count));
    }
    stream_->synchronize();
  }

 private:
  std::byte* sum() const { return memory_.get() + kAlignment; }
  std::byte* partials() const { return sum() + kAlignment; }

  MemoryHold memory_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Kernels> kernels_;
};

Matrix flat(const Matrix& values) { return {values.data, values.type, 1, values.rows * values.cols}; }

void check(const Backend* device, std::span<const ClippedTensor> tensors, double max_norm, double p) {
  if (!(p >= 1)) refuse("the norm type must be at least 1, not {}", p);
  if (!(max_norm >= 0)) refuse("the largest norm must be at least 0, not {}", max_norm);
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Matrix& values = tensors[index].values;
    if (values.rows > 1 && values.stride != values.cols) {
      refuse("tensor {} has {} columns but a stride of {}; pass it row by row", index, values.cols, values.stride);
    }
    if (tensors[index].space == Space::kDevice && device == nullptr) {
      refuse("tensor {} is on the device, so clipping needs that backend", index);
    }
  }
}

}  // namespace

double clip_grad_norm(World& world, Backend* device, std::span<const ClippedTensor> tensors, double max_norm,
                      double p) {
  const std::unique_ptr<Backend> host = make_cpu_backend();
  std::array<std::optional<Site>, 2> sites;
  const auto site_of = [&](const ClippedTensor& tensor) -> Site& {
    std::optional<Site>& site = sites[static_cast<int>(tensor.space)];
    return site ? *site : site.emplace(tensor.space == Space::kDevice ? *device : *host);
  };

  std::vector<double> shares;
  fail_together(world, [&] {
    check(device, tensors, max_norm, p);
    for (const ClippedTensor& tensor : tensors) {
      const Matrix values = flat(tensor.values);
      if (values.cols > 0 && (tensor.sharded || world.rank() == 0)) shares.push_back(site_of(tensor).share(values, p));
    }
  });
  const double norm = norm_from_share(join_shares(all_gather_value(world, join_shares(shares, p)), p), p);
  const double factor = std::isfinite(norm) ? clip_factor(norm, max_norm) : 1;
  if (factor < 1) {
    for (const ClippedTensor& tensor : tensors) site_of(tensor).scale(flat(tensor.values), static_cast<float>(factor));
  }
  return norm;
}

}  // namespace spillway
