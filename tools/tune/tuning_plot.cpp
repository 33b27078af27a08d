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

constexpr std::string_view kHead = R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 470" role="img">
<style>
text { font: 12px system-ui, sans-serif; fill: #57606a }
.title { font-size: 17px; font-weight: 600; fill: #1f2328 }
.grid { stroke: #e4e7eb } .budget { stroke: #57606a; stroke-dasharray: 4 3 }
.static { fill: #8b98a8; fill-opacity: .55 } .best { fill: #2f6fd0 } .auto { fill: #e0751b }
.measured { fill: none; stroke: #1f2328; stroke-width: 1.2 }
</style>
<rect width="960" height="470" fill="white"/>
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
    return fmt::format("{}{}</svg>\n", kHead, body_);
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

  void point(double x, const Candidate& candidate, std::string_view style, double radius) {
    const auto circle = [&](std::string_view look, double seconds, std::string_view origin) {
      add(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="{}"><title>{}&#10;{} a step, {}&#10;)"
          "{} on the device, {} on the host</title></circle>",
          look, x, y_of(speed(seconds)), radius,
          candidate.fractions ? candidate.fractions->flags() : "--placement auto", format_seconds(seconds), origin,
          format_bytes(candidate.footprint.device), format_bytes(candidate.footprint.host));
    };
    if (candidate.measured_seconds) {
      add(R"(<path class="measured" d="M{:.1f} {:.1f}V{:.1f}"/>)", x, y_of(speed(candidate.predicted_seconds)),
          y_of(speed(*candidate.measured_seconds)));
      circle("measured", *candidate.measured_seconds, "measured");
    }
    circle(style, candidate.predicted_seconds, "predicted");
  }

  const Tuning& tuning_;
  Axis speed_;
  std::string body_;
};

}  // namespace

std::string tuning_plot(const Tuning& tuning) { return Plot(tuning).draw(); }

}  // namespace spillway
