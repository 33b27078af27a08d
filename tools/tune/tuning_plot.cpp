#include <algorithm>
#include <cmath>

#include "runtime/base/printable.h"
#include "runtime/base/units.h"
#include "tools/tune/tuning.h"

namespace spillway {
namespace {

constexpr double kTop = 120;
constexpr double kBottom = 410;
constexpr double kPanelWidth = 390;
constexpr double kShardTop = 590;
constexpr double kShardBottom = 800;

constexpr std::string_view kHead = R"(<style>
text { font: 12px system-ui, sans-serif; fill: #57606a }
.title { font-size: 17px; font-weight: 600; fill: #1f2328 }
.grid { stroke: #e4e7eb } .budget { stroke: #57606a; stroke-dasharray: 4 3 }
.static { fill: #8b98a8; fill-opacity: .55 } .best { fill: #2f6fd0 } .auto { fill: #e0751b }
.measured { fill: none; stroke: #1f2328; stroke-width: 1.2 }
.line { fill: none; stroke: #2f6fd0; stroke-width: 1.5 } .over { fill: white; stroke: #c4432b; stroke-width: 1.5 }
</style>
<rect width="100%" height="100%" fill="white"/>
)";

std::string as_text(std::string_view name) {
  std::string text;
  for (const char letter : printable(name, 60)) {
    text +=
        letter == '<' || letter == '>' || letter == '&' ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return text;
}

// From 0 to a round number.
struct Axis {
  explicit Axis(double most) : step(std::pow(10, std::floor(std::log10(most / 2)))) {
    for (const double factor : {2.0, 2.5, 2.0}) step *= most / step > 6 ? factor : 1;
    ticks = static_cast<int>(most / step) + 1;
  }

  double share(double value) const { return value / (step * ticks); }

  double step;
  int ticks = 0;
};

class Plot {
 public:
  explicit Plot(const Tuning& tuning)
      : tuning_(tuning), speed_(most([&](const Candidate& candidate) {
          return std::max(speed(candidate.predicted_seconds), tuning.tokens_a_second(candidate));
        })) {}

  std::string draw() {
    add(R"(<text class="title" x="24" y="32">Speed against memory: {}</text>)", as_text(tuning_.model));
    add(R"(<text x="24" y="52">{}, {} tokens a step. Of {} static settings, {} fit. Point at one for its flags.</text>)",
        as_text(tuning_.machine), with_commas(tuning_.tokens), tuning_.sweep.tried, tuning_.sweep.fitted);
    double x = 30;
    for (const auto& [style, name] : {std::pair("auto", "auto"), std::pair("best", "best static"),
                                      std::pair("static", "other static"), std::pair("measured", "measured")}) {
      if (name == std::string_view("measured") && !tuning_.automatic.measured_seconds) continue;
      add(R"(<circle class="{}" cx="{}" cy="74" r="5"/><text x="{}" y="78">{}</text>)", style, x, x + 10, name);
      x += 100;
    }
    add(R"(<text x="24" y="{}">tokens/s</text>)", kTop - 16);
    panel(76, "Device", &Footprint::device, tuning_.budget.device);
    panel(546, "Host", &Footprint::host, tuning_.budget.host);
    if (!tuning_.by_shard.empty()) shard_panels();
    return fmt::format(R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 {}" role="img">{}{}</svg>{})",
                       (tuning_.by_shard.empty() ? kBottom : kShardBottom) + 60, kHead, body_, '\n');
  }

 private:
  template <class... Args>
  void add(fmt::format_string<Args...> element, Args&&... args) {
    body_ += fmt::format(element, std::forward<Args>(args)...) + "\n";
  }

  double most(const std::function<double(const Candidate&)>& value) const {
    double most = value(tuning_.automatic);
    for (const Candidate& candidate : tuning_.sweep.ranked) most = std::max(most, value(candidate));
    return most;
  }

  double speed(double seconds) const { return static_cast<double>(tuning_.tokens) / seconds; }
  double y_of(double tokens_a_second) const { return kBottom - (kBottom - kTop) * speed_.share(tokens_a_second); }

  void panel(double left, std::string_view name, int64_t Footprint::*memory, int64_t budget) {
    double widest = most([&](const Candidate& candidate) { return static_cast<double>(candidate.footprint.*memory); });
    const bool shows_budget = static_cast<double>(budget) < 2 * widest;
    if (shows_budget) widest = static_cast<double>(budget);
    const int64_t unit = widest < kGiB ? kMiB : kGiB;
    const auto in_units = [&](auto bytes) { return static_cast<double>(bytes) / static_cast<double>(unit); };
    const Axis axis(in_units(widest));
    const auto x_of = [&](double units) { return left + kPanelWidth * axis.share(units); };

    for (int tick = 0; tick <= speed_.ticks; ++tick) {
      const double value = tick * speed_.step;
      add(R"(<path class="grid" d="M{} {:.1f}h{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)", left,
          y_of(value), kPanelWidth, left - 8, y_of(value) + 4,
          speed_.step < 1 ? fmt::format("{:g}", value) : with_commas(std::llround(value)));
    }
    for (int tick = 0; tick <= axis.ticks; ++tick) {
      add(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:g}</text>)", x_of(tick * axis.step), kBottom + 18,
          tick * axis.step);
    }
    add(R"(<text x="{}" y="{}" text-anchor="middle">{} memory, {}</text>)", left + kPanelWidth / 2, kBottom + 42, name,
        unit == kGiB ? "GiB" : "MiB");
    if (shows_budget) {
      add(R"(<path class="budget" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}" text-anchor="middle">budget</text>)",
          x_of(in_units(budget)), kTop, kBottom, kTop - 6);
    }
    const std::vector<Candidate>& ranked = tuning_.sweep.ranked;
    for (size_t i = ranked.size(); i-- > 0;) {
      point(x_of(in_units(ranked[i].footprint.*memory)), ranked[i], i == 0 ? "best" : "static", i == 0 ? 6.5 : 3.5);
    }
    point(x_of(in_units(tuning_.automatic.footprint.*memory)), tuning_.automatic, "auto", 5);
  }

  void circle(std::string_view style, double x, double y, double radius, const Candidate& candidate, double seconds,
              std::string_view origin) {
    add(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="{}"><title>{}&#10;{} a step, {}&#10;)"
        "{} on the device, {} on the host</title></circle>",
        style, x, y, radius, candidate.fractions ? candidate.fractions->flags() : "--placement auto",
        format_seconds(seconds), origin, format_bytes(candidate.footprint.device),
        format_bytes(candidate.footprint.host));
  }

  void point(double x, const Candidate& candidate, std::string_view style, double radius) {
    const auto mark = [&](std::string_view look, double seconds, std::string_view origin) {
      circle(look, x, y_of(speed(seconds)), radius, candidate, seconds, origin);
    };
    if (candidate.measured_seconds) {
      add(R"(<path class="measured" d="M{:.1f} {:.1f}V{:.1f}"/>)", x, y_of(speed(candidate.predicted_seconds)),
          y_of(speed(*candidate.measured_seconds)));
      mark("measured", *candidate.measured_seconds, "measured");
    }
    mark(style, candidate.predicted_seconds, "predicted");
  }

  void shard_panels() {
    const std::vector<Candidate>& series = tuning_.by_shard;
    const Candidate& held = series.front();
    add(R"(<text class="title" x="24" y="{}">Time and memory along --shard-param-frac</text>)", kShardTop - 84);
    add(R"(<text x="24" y="{}">All else as in the best static setting: --offload-optim-frac {:g} --offload-param-frac {:g} )"
        "--micro-batch {}, and its recomputation.</text>",
        kShardTop - 64, held.fractions->offload_optim, held.fractions->offload_param, held.placement.micro_batch);
    double x = 30;
    for (const auto& [style, name] :
         {std::pair("best", "predicted"), std::pair("measured", "measured"), std::pair("over", "does not fit")}) {
      if (name == std::string_view("measured") && !tuning_.automatic.measured_seconds) continue;
      add(R"(<circle class="{}" cx="{}" cy="{}" r="5"/><text x="{}" y="{}">{}</text>)", style, x, kShardTop - 44,
          x + 10, kShardTop - 40, name);
      x += 100;
    }
    double longest = 0;
    int64_t largest = 0;
    for (const Candidate& candidate : series) {
      longest = std::max({longest, candidate.predicted_seconds, candidate.measured_seconds.value_or(0)});
      largest = std::max(largest, candidate.footprint.device);
    }
    const double second = longest < 1 ? 1e3 : 1;
    const Axis time(longest * second);
    shard_panel(76, longest < 1 ? "ms a step" : "seconds a step", time,
                [&](const Candidate& candidate) { return candidate.predicted_seconds * second; });
    for (const Candidate& candidate : series) {
      if (!candidate.measured_seconds) continue;
      circle("measured", shard_x(76, candidate), shard_y(time, *candidate.measured_seconds * second), 5.5, candidate,
             *candidate.measured_seconds, "measured");
    }

    const bool shows_budget = tuning_.budget.device / 2 < largest;
    if (shows_budget) largest = std::max(largest, tuning_.budget.device);
    const auto unit = static_cast<double>(largest < kGiB ? kMiB : kGiB);
    const Axis memory(static_cast<double>(largest) / unit);
    shard_panel(546, largest < kGiB ? "device memory, MiB" : "device memory, GiB", memory,
                [&](const Candidate& candidate) { return static_cast<double>(candidate.footprint.device) / unit; });
    if (!shows_budget) return;
    const double y = shard_y(memory, static_cast<double>(tuning_.budget.device) / unit);
    add(R"(<path class="budget" d="M546 {:.1f}h{}"/><text x="{}" y="{:.1f}" text-anchor="end">budget</text>)", y,
        kPanelWidth, 546 + kPanelWidth, y - 5);
  }

  static double shard_x(double left, const Candidate& candidate) {
    return left + kPanelWidth * candidate.fractions->shard_param;
  }
  static double shard_y(const Axis& axis, double value) {
    return kShardBottom - (kShardBottom - kShardTop) * axis.share(value);
  }

  void shard_panel(double left, std::string_view name, const Axis& axis,
                   const std::function<double(const Candidate&)>& value) {
    add(R"(<text x="{}" y="{}">{}</text>)", left - 52, kShardTop - 14, name);
    for (int tick = 0; tick <= axis.ticks; ++tick) {
      const double y = shard_y(axis, tick * axis.step);
      add(R"(<path class="grid" d="M{} {:.1f}h{}"/><text x="{}" y="{:.1f}" text-anchor="end">{:g}</text>)", left, y,
          kPanelWidth, left - 8, y + 4, tick * axis.step);
    }
    for (const double tick : {0.0, 0.25, 0.5, 0.75, 1.0}) {
      add(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:g}</text>)", left + kPanelWidth * tick, kShardBottom + 18,
          tick);
    }
    for (const auto& [x, words] :
         {std::pair(0.0, tuning_.sharded ? "ZeRO-2" : ""), std::pair(0.5, "--shard-param-frac"),
          std::pair(1.0, tuning_.sharded ? "ZeRO-3" : "")}) {
      add(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)", left + kPanelWidth * x, kShardBottom + 38, words);
    }
    std::string points;
    for (const Candidate& candidate : tuning_.by_shard)
      points += fmt::format("{:.1f},{:.1f} ", shard_x(left, candidate), shard_y(axis, value(candidate)));
    add(R"(<polyline class="line" points="{}"/>)", points);
    for (const Candidate& candidate : tuning_.by_shard) {
      circle(candidate.footprint.fits(tuning_.budget) ? "best" : "over", shard_x(left, candidate),
             shard_y(axis, value(candidate)), 3.5, candidate, candidate.predicted_seconds, "predicted");
    }
  }

  const Tuning& tuning_;
  Axis speed_;
  std::string body_;
};

}  // namespace

std::string tuning_plot(const Tuning& tuning) { return Plot(tuning).draw(); }

}  // namespace spillway
