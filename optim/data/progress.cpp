#include "optim/data/progress.h"

#include <algorithm>

#include "runtime/base/units.h"

namespace spillway::data {

Progress::Progress(std::string label, int64_t total, Notify notify, Clock::time_point start)
    : label_(std::move(label)), total_(total), notify_(std::move(notify)), start_(start), shown_at_(start) {}

void Progress::reach(int64_t done, Clock::time_point now) {
  using namespace std::chrono_literals;
  if (!notify_ || done <= 0 || total_ <= 0 || shown_share_ == 1) return;
  const double share = std::min(1.0, static_cast<double>(done) / static_cast<double>(total_));
  const auto quiet = now - shown_at_;
  const bool closes_the_bar = share == 1 && shown_share_ > 0;
  if (!closes_the_bar && quiet < (share - shown_share_ >= 0.1 ? 2s : 60s)) return;
  shown_at_ = now;
  shown_share_ = share;

  constexpr int kWidth = 20;
  const double seconds = std::chrono::duration<double>(now - start_).count();
  const std::string time =
      share == 1 ? "in " + format_seconds(seconds) : format_seconds(seconds / share - seconds) + " left";
  notify_(fmt::format("{} [{:.<{}}] {:3}% of {}, {}", label_, std::string(static_cast<size_t>(share * kWidth), '#'),
                      kWidth, static_cast<int>(share * 100), format_bytes(total_), time));
}

}  // namespace spillway::data
