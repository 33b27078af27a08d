// Defines a small model and teaches it to count: first under a placement policy of its own, and then under the
// automatic one, with no more device memory than that took.

#include <spillway/spillway.h>

#include <iostream>
#include <stdexcept>

namespace {

using spillway::MemoryChoice;

constexpr int kVocabulary = 32;
constexpr int kBatch = 4;
constexpr int kLength = 16;

void define(spillway::Network& network) {
  network.begin_block("embedding");
  auto x = network.embed("tokens", 64);
  for (const std::string layer : {"first", "second", "third"}) {
    network.begin_block(layer);
    x = network.attention(layer + ".attention", network.rms_norm(layer + ".attention_norm", x), 4, 2, x);
    x = network.gated_mlp(layer + ".mlp", network.rms_norm(layer + ".mlp_norm", x), 256, x);
  }
  network.begin_block("head");
  network.predict("head", network.rms_norm("norm", x));
}

// The first chunk stays on the device. The others live on the host, and take turns in who updates them.
MemoryChoice mostly_on_the_host(const spillway::MemoryProblem& problem) {
  MemoryChoice choice{.chunks = std::vector<MemoryChoice::Chunk>(problem.chunks.size()), .micro_batch = 2};
  for (size_t chunk = 1; chunk < problem.chunks.size(); ++chunk) {
    choice.chunks[chunk] = {MemoryChoice::Home::kHost,
                            chunk % 2 == 0 ? MemoryChoice::Update::kHost : MemoryChoice::Update::kStreamed};
  }
  return choice;
}

void teach(spillway::Training& training) {
  std::vector<spillway::TokenRow> rows(kBatch);
  for (int row = 0; row < kBatch; ++row) {
    for (int i = 0; i < kLength; ++i) rows[row].ids.push_back((8 * row + i) % kVocabulary);
  }
  const double first = training.step(rows);
  double last = first;
  for (int step = 1; step < 20; ++step) last = training.step(rows);
  std::cout << "The loss went from " << first << " to " << last << " in " << training.device_bytes() << " bytes.\n";
  std::cout << "The first gradient of norm.weight is " << training.gradient("norm.weight").front();
  std::cout << ", and its first value is " << training.tensor("norm.weight").front() << ".\n";
  if (!(last < first / 4)) throw std::runtime_error("the model has not learned to count");
}

}  // namespace

int main() try {
  const spillway::OwnModel model{kVocabulary, define};
  spillway::TrainingSettings settings{.batch = kBatch, .seq_len = kLength, .lr = 3e-3, .chunk_size = 16384};
  settings.policy = mostly_on_the_host;
  {
    spillway::Training by_hand(model, settings);
    teach(by_hand);
    settings.gpu_memory = by_hand.device_bytes();
  }
  settings.policy = nullptr;
  spillway::Training automatic(model, settings);
  teach(automatic);
  std::cout << automatic.trace();
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
