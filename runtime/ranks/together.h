#pragma once

// Small things that all ranks of a world do at the same point.

#include <cstring>
#include <functional>
#include <span>

#include "runtime/ranks/world.h"

namespace spillway {

// Everyone's values, in rank order.
template <class T>
std::vector<std::vector<T>> all_gather_values(World& world, std::span<const T> mine) {
  std::vector<std::vector<T>> all;
  for (const std::string& bytes : world.all_gather({reinterpret_cast<const char*>(mine.data()), mine.size_bytes()})) {
    all.emplace_back(bytes.size() / sizeof(T));
    if (!bytes.empty()) std::memcpy(all.back().data(), bytes.data(), bytes.size());
  }
  return all;
}

template <class T>
std::vector<T> all_gather_value(World& world, const T& mine) {
  std::vector<T> all;
  for (const std::vector<T>& one : all_gather_values(world, std::span(&mine, 1))) all.push_back(one.at(0));
  return all;
}

bool on_any_rank(World& world, bool mine);

// Runs `body` on every rank. If it throws on any, all throw that refusal or error, so none waits for one that has left.
// It must not fail between two collectives of its own.
void fail_together(World& world, const std::function<void()>& body);

// The same for a body that only rank 0 runs.
void on_first_rank(World& world, const std::function<void()>& body);

}  // namespace spillway
