#include "optim/data/masking.h"

#include <algorithm>
#include <utility>

#include "optim/data/python.h"
#include "optim/data/shuffle.h"
#include "optim/data/tokenizer_files.h"
#include "runtime/io/json.h"

namespace spillway::data {
namespace {

constexpr int64_t kPercentHidden = 15;

int64_t hidden_of(int64_t candidates) {
  return std::min(candidates, std::max<int64_t>(1, (candidates * kPercentHidden + 50) / 100));
}

std::vector<int32_t> ids_of(const Json& list, int64_t limit) {
  std::vector<int32_t> ids;
  for (const Json& id : list.items(kMaxJsonValues)) ids.push_back(static_cast<int32_t>(id.integer(0, limit - 1)));
  return ids;
}

}  // namespace

bool shows_its_targets(const TokenFile& tokens) {
  bool shows = true;
  tokens.for_each([&](const TokenRecord& record) {
    shows = shows && (record.ids.data() == record.labels.data() ||
                      std::ranges::equal(record.ids, record.labels, [](int32_t id, int32_t label) {
                        return label == id || label == kIgnoredLabel;
                      }));
  });
  tokens.release_pages();
  return shows;
}

Masking::Masking(SpecialTokens tokens) : tokens_(std::move(tokens)) { std::ranges::sort(tokens_.all); }

Masking Masking::of_tokenizer(const DataOptions& options, const Notify& notify) {
  const auto reject = [&](std::string_view lack) {
    refuse(
        "the rows have to be masked for this model, but it has no {}; add one, or give rows of masked input_ids with "
        "labels",
        lack);
  };
  if (!has_tokenizer(options.model_folder)) reject("tokenizer");
  Python python(options, notify);
  python.send("specials", {});
  const Json answer = Json::parse(python.receive(), "the model's tokenizer");
  if (!answer["mask"].is_set()) reject("mask_token in its tokenizer");
  Masking masking({static_cast<int32_t>(answer["mask"].integer(0, options.vocabulary - 1)),
                   static_cast<int32_t>(std::min(answer["size"].integer(1, INT32_MAX), options.vocabulary)),
                   ids_of(answer["special"], INT32_MAX), ids_of(answer["start"], options.vocabulary),
                   ids_of(answer["end"], options.vocabulary)});
  if (std::cmp_less_equal(options.seq_len, masking.frame_size())) {
    refuse("--seq-len {} leaves no room beside the {} tokens around each text", options.seq_len, masking.frame_size());
  }
  return masking;
}

bool Masking::is_candidate(int32_t label) const {
  return label != kIgnoredLabel && !std::ranges::binary_search(tokens_.all, label);
}

int64_t Masking::candidates(const Row& row) const {
  return std::ranges::count_if(row.labels, [this](int32_t label) { return is_candidate(label); });
}

int64_t Masking::targets(const Row& row) const { return hidden_of(candidates(row)); }

std::span<const int32_t> Masking::missing_start(const Row& row) const {
  const std::span<const int32_t> start = tokens_.start;
  return std::ranges::equal(row.ids.first(std::min(row.ids.size(), start.size())), start) ? start.first(0) : start;
}

std::span<const int32_t> Masking::missing_end(const Row& row) const {
  const std::span<const int32_t> end = tokens_.end;
  return std::ranges::equal(row.ids.last(std::min(row.ids.size(), end.size())), end) ? end.first(0) : end;
}

int32_t Masking::framed_length(const Row& row) const {
  return static_cast<int32_t>(missing_start(row).size() + row.ids.size() + missing_end(row).size());
}

Row Masking::apply(const Row& row, bool frame, uint64_t key) const {
  const size_t length = frame ? framed_length(row) : row.ids.size();
  const auto words = std::make_shared<std::vector<int32_t>>(2 * length, kIgnoredLabel);
  const std::span<int32_t> ids = std::span(*words).first(length);
  const std::span<int32_t> labels = std::span(*words).last(length);
  const size_t first = frame ? missing_start(row).size() : 0;
  std::ranges::copy(row.ids, ids.subspan(first).begin());
  if (frame) {
    std::ranges::copy(missing_start(row), ids.begin());
    std::ranges::copy(missing_end(row), ids.subspan(first + row.ids.size()).begin());
  }

  // Taking each candidate with probability wanted / left makes every choice of that many equally likely.
  uint64_t left = candidates(row);
  uint64_t wanted = targets(row);
  for (size_t i = 0; wanted > 0; ++i) {
    if (!is_candidate(row.labels[i]) || random_bits(key, 2 * i) % left-- >= wanted) continue;
    --wanted;
    labels[first + i] = row.labels[i];
    const uint64_t bits = random_bits(key, 2 * i + 1);
    if (bits % 10 < 8) ids[first + i] = tokens_.mask;
    if (bits % 10 == 8) ids[first + i] = static_cast<int32_t>(bits / 10 % tokens_.vocabulary);
  }
  return {ids, labels, words};
}

}  // namespace spillway::data
